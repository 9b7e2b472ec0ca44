//go:build linux

package reseed

import (
	"bufio"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/openenvvm/openenvvm/internal/guest/agent"
	"github.com/openenvvm/openenvvm/internal/guest/proc"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func library(t *testing.T, modules ...string) string {
	lib := t.TempDir()
	for _, name := range modules {
		check(t, os.WriteFile(filepath.Join(lib, name), nil, 0o644))
	}
	check(t, Install([]string{lib}))
	return lib
}

// python is a process of this machine's Python that has loaded the hook.
type python struct {
	*Pythons
	t      *testing.T
	pid    int
	input  io.Writer
	output *bufio.Reader
}

func startPython(t *testing.T, script string) *python {
	lib := library(t, "contextvars.py")
	check(t, os.Remove(filepath.Join(lib, "contextvars.py")))
	// With -S nothing that this machine has installed is imported first.
	cmd := exec.CommandContext(t.Context(), "python3", "-S", "-u", "-c", "import sitecustomize\n"+script)
	cmd.Env, cmd.Stderr = append(os.Environ(), "PYTHONPATH="+lib), os.Stderr
	input, err := cmd.StdinPipe()
	check(t, err)
	output, err := cmd.StdoutPipe()
	check(t, err)
	check(t, cmd.Start())
	pythons, err := New(func() []int { return []int{cmd.Process.Pid} })
	t.Cleanup(func() { _, _ = cmd.Wait(), pythons.Close() })
	check(t, err)
	return &python{pythons, t, cmd.Process.Pid, input, bufio.NewReader(output)}
}

func (p *python) line() string {
	p.t.Helper()
	line, err := p.output.ReadString('\n')
	check(p.t, err)
	return strings.TrimSpace(line)
}

func (p *python) reseed(scope agent.Scope) {
	p.t.Helper()
	if warning, err := p.Reseed(scope); warning != "" || err != nil {
		p.t.Fatalf("reseeding gave %q, %v", warning, err)
	}
}

// next lets the script go on, and returns what it prints.
func (p *python) next() string {
	p.t.Helper()
	_, err := io.WriteString(p.input, "\n")
	check(p.t, err)
	return p.line()
}

// firstOf42 is the first number for the seed 42.
const firstOf42 = "0.6394267984578837"

func TestNoBlockingCallReturnsEarly(t *testing.T) {
	for name, call := range map[string]string{
		"pause":  "signal.pause()",
		"sleep":  "ctypes.CDLL(None).sleep(1000)",
		"poll":   "ctypes.CDLL(None).poll(None, 0, -1)",
		"select": "r, w = os.pipe(); os.set_blocking(w, False); signal.set_wakeup_fd(w); select.select([r], [], [])",
	} {
		t.Run(name, func(t *testing.T) {
			p := startPython(t, `
import ctypes, os, random, select, signal, threading, time
random.seed(42)
def serve():
    time.sleep(0.1)
    print("ready"); input(); time.sleep(0.1); print(random.random()); os._exit(0)
threading.Thread(target=serve).start()
`+call+`
print("it returned")`)
			p.line()
			if warning := p.Prepare(); warning != "" {
				t.Error(warning)
			}
			p.reseed(agent.ReseedAll)
			if drawn := p.next(); drawn == firstOf42 || !strings.HasPrefix(drawn, "0.") && !strings.Contains(drawn, "e-") {
				t.Errorf("it printed %s", drawn)
			}
		})
	}
}

func TestAProcessThatIsBusyInCReseedsBeforeItDraws(t *testing.T) {
	for scope, wantSame := range map[agent.Scope]bool{agent.ReseedAll: false, agent.ReseedNone: true} {
		t.Run("", func(t *testing.T) {
			// PyDLL keeps the GIL, so this process runs no Python from its first line until it is sent one.
			p := startPython(t, `
import ctypes, random
random.seed(42)
ctypes.PyDLL(None).system(b"echo busy; read line")
print(random.random())`)
			p.line()
			p.reseed(agent.ReseedNone)
			p.reseed(scope)
			if drawn := p.next(); drawn == firstOf42 != wantSame {
				t.Errorf("with scope %d it drew %s", scope, drawn)
			}
		})
	}
}

func TestASlowReseedKeepsTheGIL(t *testing.T) {
	// A follower that takes seconds comes before the one that reseeds. The process has one CPU and cannot
	// preempt the hook's thread, as in a guest of one vCPU. docs/guest.md has the race that a second allows.
	p := startPython(t, `
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import ctypes, random, sys
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
hook = sys.meta_path[0].find_spec.__globals__  # Debian's own sitecustomize has taken its name
class Slow(hook["Follower"]):
    def reseed(self, *_):
        ctypes.PyDLL(None).usleep(1_500_000)
hook["listener"].followers.insert(0, Slow())
random.seed(42)
ctypes.PyDLL(None).system(b"echo busy; read line")
print(random.random())`)
	p.line()
	p.reseed(agent.ReseedAll)
	if drawn := p.next(); drawn == firstOf42 {
		t.Error("it drew from its parent's stream")
	}
}

func TestARestoreLeavesASeededGenerator(t *testing.T) {
	p := startPython(t, `
import random
seeded, copy = random.Random(42), random.Random(0)
random.Random.__mro__[1].setstate(copy, random.Random.__mro__[1].getstate(random._inst))
print("ready"); input(); print(seeded.random(), random.random() == copy.random())`)
	p.line()
	p.Prepare()
	p.reseed(agent.ReseedUnseeded)
	if got := p.next(); got != firstOf42+" False" {
		t.Errorf("it printed %s", got)
	}
}

func TestTheHookKeepsSignaturesAndHidesItsThread(t *testing.T) {
	const script = `
import inspect, os, random, signal, sys, threading, warnings
for f in random.seed, random.Random.seed, random.Random.getstate, random.Random.setstate:
    print(inspect.signature(f), inspect.getfullargspec(f), f.__qualname__, len(f.__doc__), end=" ")
random.Random.seed(self=random.Random(), a=1, version=1)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    os.fork() or os._exit(0)
print(threading.active_count(), caught, signal.pthread_sigmask(signal.SIG_BLOCK, []), threading.stack_size(), sys.getswitchinterval())`
	want, err := exec.Command("python3", "-S", "-c", script).Output()
	check(t, err)
	if got := startPython(t, script).line(); got != strings.TrimSpace(string(want)) {
		t.Errorf("with the hook: %s\nwithout it: %s", got, want)
	}
}

func TestAPythonWithNoGeneratorGetsNoThread(t *testing.T) {
	p := startPython(t, `print("ready"); input()`)
	p.line()
	if warning, threads := p.Prepare(), proc.Status(p.pid).Number("Threads:"); warning != "" || threads != 1 {
		t.Errorf("it has %d threads, and the warning %q", threads, warning)
	}
}

func TestOldPythonsGetNoHook(t *testing.T) {
	if exists(filepath.Join(library(t, "os.py", "random.py"), "sitecustomize")) {
		t.Error("a Python before 3.7 got the hook, which it cannot parse")
	}
}
