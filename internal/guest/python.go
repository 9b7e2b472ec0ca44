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

	"github.com/openenvvm/openenvvm/internal/guest/agent"
)

//go:embed reseed.py
var hook []byte

// These are repeated in reseed.py. Each scope has a signal, counted from reseedSignal.
const (
	prepareSignal = unix.Signal(60)
	reseedSignal  = unix.Signal(61)
	answerSocket  = "@openenvvm-reseed"
)

const (
	// answerTimeout allows for a scan of a large heap under emulation.
	answerTimeout = 60 * time.Second
	// newcomerTimeout is for a process that an episode started, which may be stopped or
	// blocked outside Python. It will still reseed before it runs any more of that.
	newcomerTimeout = 3 * time.Second
)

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
	for _, pid := range processes() {
		switch {
		case !isPython(pid):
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

func (p *pythons) reseed(scope agent.Scope) (warning string, err error) {
	var newcomers []int
	if scope != agent.ReseedUnseeded {
		newcomers = slices.DeleteFunc(processes(), func(pid int) bool {
			_, known := p.hooked[pid]
			return known || !hasHook(pid) || !isPython(pid) // a Go program catches every signal
		})
	}
	silent, failures := p.ask(reseedSignal+unix.Signal(scope), newcomers...)
	if len(silent) > 0 {
		return "", fmt.Errorf("%s did not reseed within %v", describe(silent[0]), answerTimeout)
	}
	return strings.Join(failures, "\n"), nil
}

// ask signals the hooked processes and any newcomers, and waits for those that may answer.
func (p *pythons) ask(signal unix.Signal, newcomers ...int) (silent []int, failures []string) {
	waiting, began := map[int]bool{}, time.Now()
	for _, pid := range slices.AppendSeq(slices.Clone(newcomers), maps.Keys(p.hooked)) {
		// Handlers run in the main thread, which may be asleep. The signal would
		// kill a process that has become another program, hence the check.
		if answers, known := p.hooked[pid]; hasHook(pid) && unix.Tgkill(pid, pid, signal) == nil && (answers || !known) {
			waiting[pid] = true
		}
	}
	text, control := make([]byte, 1024), make([]byte, unix.CmsgSpace(unix.SizeofUcred))
	for len(waiting) > 0 && time.Since(began) < answerTimeout {
		_ = p.answers.SetReadDeadline(time.Now().Add(time.Second))
		n, controlSize, _, _, err := p.answers.ReadMsgUnix(text, control)
		if err != nil {
			maps.DeleteFunc(waiting, func(pid int, _ bool) bool {
				return !hasHook(pid) || slices.Contains(newcomers, pid) && time.Since(began) > newcomerTimeout
			})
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

func processes() (pids []int) {
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil && pid != 1 {
			pids = append(pids, pid)
		}
	}
	return pids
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
	const signals = 0b1111 << (prepareSignal - 1)
	status, _ := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/status")
	_, rest, found := bytes.Cut(status, []byte("SigCgt:\t"))
	if !found || len(rest) < 16 || bytes.Contains(status, []byte("State:\tZ")) {
		return false
	}
	caught, _ := strconv.ParseUint(string(rest[:16]), 16, 64)
	return caught&signals == signals
}

func describe(pid int) string {
	return fmt.Sprintf("Python process %d (%s)", pid, procField(fmt.Sprintf("/proc/%d/status", pid), "Name:"))
}
