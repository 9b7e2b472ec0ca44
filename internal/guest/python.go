//go:build linux

package guest

import (
	"bytes"
	_ "embed"
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

//go:embed reseed.py
var hook []byte

// These three are repeated in reseed.py.
const (
	prepareSignal = unix.Signal(61)
	reseedSignal  = unix.Signal(62)
	answerSocket  = "@openenvvm-reseed"
)

// answerTimeout allows for a scan of a large heap under emulation.
const answerTimeout = 60 * time.Second

// installHook makes every Python of the image load reseed.py as it starts. In
// the standard library it also reaches venvs that are made later, and needs no
// variable that the program could see. As a package it comes before any
// sitecustomize.py beside it, which it then runs.
func installHook(patterns []string) error {
	for _, pattern := range patterns {
		libs, _ := filepath.Glob(pattern)
		for _, lib := range libs {
			info, err := os.Stat(lib)
			if err != nil {
				return err
			}
			dir := filepath.Join(lib, "sitecustomize")
			if err := os.Mkdir(dir, 0o755); errors.Is(err, os.ErrExist) {
				continue // the image's own; prepare will warn of its processes
			}
			err = errors.Join(os.WriteFile(filepath.Join(dir, "__init__.py"), hook, 0o644), os.Chtimes(lib, time.Time{}, info.ModTime()))
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// pythons reaches the hook in each Python process, by signal.
type pythons struct {
	answers *net.UnixConn
	// hooked had the hook at the snapshot. The value says whether it answered.
	hooked map[int]bool
}

func newPythons() (*pythons, error) {
	answers, err := net.ListenUnixgram("unixgram", &net.UnixAddr{Name: answerSocket})
	if err != nil {
		return nil, err
	}
	raw, err := answers.SyscallConn()
	if err == nil {
		err = raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_PASSCRED, 1) })
	}
	if err != nil {
		return nil, errors.Join(err, answers.Close())
	}
	return &pythons{answers: answers}, nil
}

// prepare has each process find its generators, which is too slow to do in every clone.
func (p *pythons) prepare() (warning string) {
	p.hooked = map[int]bool{}
	var problems []string
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		switch {
		case err != nil || !isPython(pid):
		case hasHook(pid):
			p.hooked[pid] = true
		default:
			problems = append(problems, describe(pid)+" did not load the reseeding hook (it ran with -S, has its own sitecustomize on PYTHONPATH, or was installed after convert), so clones share its random numbers")
		}
	}
	silent, failures := p.ask(prepareSignal)
	for _, pid := range silent {
		p.hooked[pid] = false
		problems = append(problems, describe(pid)+" has its main thread blocked outside Python, so it is reseeded only when that returns")
	}
	return strings.Join(append(problems, failures...), "\n")
}

func (p *pythons) reseed() (warning string, err error) {
	silent, failures := p.ask(reseedSignal)
	if len(silent) > 0 {
		return "", fmt.Errorf("%s did not reseed within %v", describe(silent[0]), answerTimeout)
	}
	return strings.Join(failures, "\n"), nil
}

// ask signals the hooked processes, and waits for those that are known to answer.
func (p *pythons) ask(signal unix.Signal) (silent []int, failures []string) {
	waiting := map[int]bool{}
	for pid, answers := range p.hooked {
		// Handlers run in the main thread, which may be asleep. The signal would
		// kill a process that has become another program, hence the check.
		if hasHook(pid) && unix.Tgkill(pid, pid, signal) == nil && answers {
			waiting[pid] = true
		}
	}
	text, control := make([]byte, 1024), make([]byte, unix.CmsgSpace(unix.SizeofUcred))
	for deadline := time.Now().Add(answerTimeout); len(waiting) > 0 && time.Now().Before(deadline); {
		_ = p.answers.SetReadDeadline(time.Now().Add(time.Second))
		n, controlSize, _, _, err := p.answers.ReadMsgUnix(text, control)
		if err != nil {
			maps.DeleteFunc(waiting, func(pid int, _ bool) bool { return !hasHook(pid) })
			continue
		}
		if pid := sender(control[:controlSize]); waiting[pid] && n > 0 && text[0] == byte(signal) {
			delete(waiting, pid)
			if n > 1 {
				failures = append(failures, fmt.Sprintf("%s could not reseed: %s", describe(pid), text[1:n]))
			}
		}
	}
	return slices.Sorted(maps.Keys(waiting)), failures
}

func sender(control []byte) int {
	messages, err := unix.ParseSocketControlMessage(control)
	if err != nil || len(messages) == 0 {
		return 0
	}
	credentials, err := unix.ParseUnixCredentials(&messages[0])
	if err != nil {
		return 0
	}
	return int(credentials.Pid)
}

func isPython(pid int) bool {
	program, _ := os.Readlink(fmt.Sprintf("/proc/%d/exe", pid))
	if name := filepath.Base(program); strings.HasPrefix(name, "python") || strings.HasPrefix(name, "pypy") {
		return true
	}
	mappings, _ := os.ReadFile(fmt.Sprintf("/proc/%d/maps", pid))
	return bytes.Contains(mappings, []byte("/libpython"))
}

func hasHook(pid int) bool {
	const both = 1<<(prepareSignal-1) | 1<<(reseedSignal-1)
	status, _ := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/status")
	_, rest, found := bytes.Cut(status, []byte("SigCgt:\t"))
	if !found || len(rest) < 16 || bytes.Contains(status, []byte("State:\tZ")) {
		return false
	}
	caught, _ := strconv.ParseUint(string(rest[:16]), 16, 64)
	return caught&both == both
}

func describe(pid int) string {
	return fmt.Sprintf("Python process %d (%s)", pid, procField(fmt.Sprintf("/proc/%d/status", pid), "Name:"))
}
