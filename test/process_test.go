//go:build linux

package test

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
)

const cacheVariable = "OPENENVVM_CACHE"

// patience bounds a wait for a server that is up, and startPatience one that may include a
// build or a boot. They are no measure of speed: they only keep a fault from hanging the suite.
func patience() time.Duration { return 45 * time.Second * time.Duration(*slowdown) }

func startPatience() time.Duration { return 8 * time.Minute * time.Duration(*slowdown) }

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	within(t, patience(), what, holds)
}

func within(t testing.TB, limit time.Duration, what string, holds func() bool) {
	t.Helper()
	if t.Failed() {
		limit = patience() / 10 // what is awaited may well never come, and the verdict is in
	}
	for deadline, looked := time.Now().Add(limit), time.Now(); !holds(); looked = time.Now() {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
		// An emulated host has one CPU, most of which must go to what is awaited.
		time.Sleep(10*time.Millisecond*time.Duration(*slowdown) + min(time.Since(looked), 500*time.Millisecond)*time.Duration(*slowdown-1))
	}
}

// process is one openenvvm command.
type process struct {
	t      testing.TB
	cmd    *exec.Cmd
	exited chan struct{}

	mu      sync.Mutex
	printed bytes.Buffer
}

// openenvvm describes a command, to be adjusted and then started.
func openenvvm(t testing.TB, args ...string) *process {
	p := &process{t: t, cmd: exec.Command(binary, args...), exited: make(chan struct{})}
	p.cmd.Env = os.Environ()
	p.cmd.Stdout, p.cmd.Stderr = p, p
	p.cmd.SysProcAttr = &syscall.SysProcAttr{}
	return p
}

// vmCommand describes run or pool on a free port.
func vmCommand(t testing.TB, verb, pkg string, args ...string) *process {
	needVMM(t)
	return openenvvm(t, append([]string{verb, pkg, "--port", "0", "--vmm", *vmm, "--boot-timeout", startPatience().String()}, args...)...)
}

func (p *process) withEnv(entries ...string) *process {
	p.cmd.Env = append(p.cmd.Env, entries...)
	return p
}

// withOwnCache keeps other tests' snapshots and VMs out of sight.
func (p *process) withOwnCache(dir string) *process { return p.withEnv(cacheVariable + "=" + dir) }

func (p *process) Write(data []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.printed.Write(data)
}

func (p *process) output() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.printed.String()
}

func (p *process) start() *process {
	p.t.Helper()
	check(p.t, p.cmd.Start())
	go func() {
		defer close(p.exited)
		_ = p.cmd.Wait() // wait reads the status
	}()
	p.t.Cleanup(func() {
		// The second signal cuts any grace short.
		p.signal(syscall.SIGTERM)
		p.signal(syscall.SIGINT)
		p.wait()
		if output := p.output(); strings.Contains(output, "goroutine ") || strings.Contains(output, "DATA RACE") {
			p.t.Error("openenvvm printed a stack trace")
		}
		if p.t.Failed() {
			output := p.output()
			p.t.Logf("%s printed:\n%s", p.cmd.Args[1:], output[max(len(output)-16<<10, 0):])
		}
	})
	return p
}

func (p *process) signal(signal syscall.Signal) { _ = p.cmd.Process.Signal(signal) }

// patience is short once the command serves.
func (p *process) patience() time.Duration {
	if strings.Contains(p.output(), "Serving ") {
		return patience()
	}
	return startPatience()
}

// wait returns the exit status.
func (p *process) wait() int {
	p.t.Helper()
	select {
	case <-p.exited:
	case <-time.After(p.patience()):
		p.signal(syscall.SIGQUIT)
		<-p.exited
		p.t.Fatal("openenvvm did not exit")
	}
	return p.cmd.ProcessState.ExitCode()
}

// await returns the first match of pattern in the output, with its groups.
func (p *process) await(pattern string) []string {
	p.t.Helper()
	return p.awaitWithin(p.patience(), pattern)
}

func (p *process) awaitWithin(limit time.Duration, pattern string) (match []string) {
	p.t.Helper()
	expression := regexp.MustCompile(pattern)
	within(p.t, limit, "the output "+pattern, func() bool {
		select {
		case <-p.exited:
			match = expression.FindStringSubmatch(p.output())
			if match == nil {
				p.t.Fatalf("openenvvm exited without printing %q", pattern)
			}
		default:
			match = expression.FindStringSubmatch(p.output())
		}
		return match != nil
	})
	return match
}

// url waits until the command serves.
func (p *process) url() string {
	p.t.Helper()
	return p.await(`Serving .* at (http://\S+) `)[1]
}

func (p *process) succeeds() *process {
	p.t.Helper()
	if status := p.start().wait(); status != 0 {
		p.t.Fatalf("exit status %d", status)
	}
	return p
}

// fails runs the command, and expects an error that has each of the phrases.
func (p *process) fails(phrases ...string) (status int) {
	p.t.Helper()
	return p.start().hasFailed(phrases...)
}

func (p *process) hasFailed(phrases ...string) (status int) {
	p.t.Helper()
	status = p.wait()
	if status <= 0 {
		p.t.Errorf("exit status %d, want a failure", status)
	}
	_, message, _ := strings.Cut(p.output(), "error: ")
	wantPhrases(p.t, message, phrases...)
	return status
}

func wantPhrases(t testing.TB, text string, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(text, phrase) {
			t.Errorf("%q is missing from %q", phrase, text)
		}
	}
}

// children returns the ids of the command's VMMs.
func (p *process) children() (pids []int) {
	statuses, _ := filepath.Glob("/proc/[0-9]*/status")
	for _, path := range statuses {
		if status, _ := os.ReadFile(path); bytes.Contains(status, fmt.Appendf(nil, "\nPPid:\t%d\n", p.cmd.Process.Pid)) && !isReaper(filepath.Dir(path)) {
			pid, _ := strconv.Atoi(filepath.Base(filepath.Dir(path)))
			pids = append(pids, pid)
		}
	}
	return pids
}

func isReaper(procDir string) bool {
	command, _ := os.ReadFile(procDir + "/cmdline")
	return string(command) == "openenvvm-reaper\x00"
}

func isRunning(pid int) bool {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	return err == nil && !bytes.Contains(status, []byte("State:\tZ"))
}

// cached lists the entries in one part of a cache.
func cached(cache, part string) []string {
	paths, _ := filepath.Glob(filepath.Join(cache, "uid0", part))
	return paths
}

// withoutJailDisks leaves out the copies of root disks, which the jailer needs even where there is no snapshot.
func withoutJailDisks(paths []string) []string {
	return slices.DeleteFunc(paths, func(path string) bool { return strings.Contains(path, "/snapshots/disk-") })
}
