//go:build linux

package test

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
)

const booting = "Booting the server"

func TestRunRestoresOneSnapshotAsSeparateMachines(t *testing.T) {
	t.Parallel()
	// The path is longer than a socket's may be.
	cache := filepath.Join(t.TempDir(), strings.Repeat("long, ", 30))
	pkg := probe.path(t)
	run := func() *process { return vmCommand(t, "run", pkg).withOwnCache(cache).start() }

	first, second := run(), run()
	a, b := first.url(), second.url()
	if boots := strings.Count(first.output()+second.output(), booting); boots != 1 {
		t.Errorf("two runs at once booted %d times, want once", boots)
	}
	if !strings.Contains(first.output(), "("+*vmm) && *vmm != "auto" {
		t.Errorf("the VMM is not %s", *vmm)
	}
	call[any](t, http.MethodPut, a+"/file?path=/work/mine", "written in the first")
	if response, _ := send(t, http.MethodGet, b+"/file?path=/work/mine", ""); response.StatusCode == http.StatusOK {
		t.Error("one run sees another's file")
	}
	if got := get[string](t, a+"/file?path=/work/mine"); got != "written in the first" {
		t.Errorf("the file reads %q", got)
	}

	time.Sleep(3 * time.Second * time.Duration(*slowdown)) // so that a clock left at the snapshot's time would show
	later := run()
	wantRightTime(t, func() observation { return get[observation](t, later.url()+"/state") })
	if strings.Contains(later.output(), booting) {
		t.Error("a later run booted again")
	}
	x, y := get[observation](t, a+"/state"), get[observation](t, b+"/state")
	if x.Boot != y.Boot || x.Random == y.Random {
		t.Errorf("want one boot and different random numbers, got %+v and %+v", x, y)
	}
	if x.Resets != 0 || x.Steps != 0 {
		t.Errorf("the warm-up reset or stepped: %+v", x)
	}

	for _, p := range []*process{first, second, later} {
		vmms := p.children()
		p.signal(syscall.SIGINT)
		if status := p.wait(); status != 0 || len(vmms) != 1 || isRunning(vmms[0]) {
			t.Errorf("after Ctrl-C: status %d, VMMs %v", status, vmms)
		}
		wantPhrases(t, p.output(), "probe got its stop signal")
	}
	if left := cached(cache, "vms/*"); len(left) > 0 {
		t.Errorf("left behind: %v", left)
	}
	for _, path := range cached(cache, "snapshots/*/*") {
		// A VMM needs some of the files, which it gets as links, and cannot enter the folder.
		info, _ := os.Stat(path)
		folder, _ := os.Stat(filepath.Dir(path))
		if info.Mode()&0o007 != 0 || info.Mode()&0o070 != 0 && info.Sys().(*syscall.Stat_t).Gid != vmmGroup || folder.Mode()&0o077 != 0 {
			t.Errorf("%s has mode %v, in a folder of %v", path, info.Mode(), folder.Mode())
		}
	}

	t.Run("kill -9 leaves no VMM, and the next run clears up", func(t *testing.T) {
		killed := run()
		killed.url()
		vmms := killed.children()
		killed.signal(syscall.SIGKILL)
		killed.wait()
		eventually(t, "the VMM to go", func() bool { return !isRunning(vmms[0]) })
		next := run()
		next.url()
		next.signal(syscall.SIGTERM)
		next.wait()
		if left := cached(cache, "vms/*"); len(left) > 0 {
			t.Errorf("left behind: %v", left)
		}
	})

	t.Run("a snapshot that will not load is taken again", func(t *testing.T) {
		state := cached(cache, "snapshots/*/state")[0]
		info, err := os.Stat(state)
		check(t, err)
		// Its size and time stay the same, so only the VMM can notice.
		check(t, os.WriteFile(state, make([]byte, info.Size()), 0o600))
		check(t, os.Chtimes(state, time.Time{}, info.ModTime()))
		p := run()
		if get[observation](t, p.url()+"/state").Boot == x.Boot {
			t.Error("the damaged snapshot was used")
		}
		wantPhrases(t, p.output(), "did not restore", booting)
	})

	// A new cache has no memory of the digests, so this hashes every file.
	vmCommand(t, "run", pkg, "--cold", "--", "exit", "0").withOwnCache(t.TempDir()).succeeds()
}

// self is the probe's view of its own process.
type self struct {
	Args, Env, Localhost []string
	Dir                  string
	UID, GID             int
	Groups               []int
	Files                map[string]string
	HostnameResolves     bool   `json:"hostname_resolves"`
	OpenFiles            uint64 `json:"open_files"`
	StdinIsEmpty         bool   `json:"stdin_is_empty"`
}

func TestRunGivesTheGuestWhatTheImageAsks(t *testing.T) {
	t.Parallel()
	url := vmCommand(t, "run", probe.path(t)).start().url()
	got := get[self](t, url+"/self")
	slices.Sort(got.Env)
	slices.Sort(got.Localhost)
	const device = "Dcrw-rw-rw- 0:0"
	want := self{
		Args: []string{"probe", "serve"}, Dir: "/work", UID: 1234, GID: 2345, Groups: []int{60, 2345},
		Env:       []string{"GREETING=hello world", "HOME=/work", "HOSTNAME=openenvvm", "PATH=/bin", "REPLACED=image"},
		Localhost: []string{"127.0.0.1", "::1"}, HostnameResolves: true, OpenFiles: 1 << 20, StdinIsEmpty: true,
		Files: map[string]string{
			"/": "drwxr-xr-x 0:0", "/work": "drwxr-xr-x 1234:2345", "/work/owned": "-rw-r--r-- 1234:2345", "/data": "drwxr-xr-x 0:0",
			"/bin/probe": "-rwxr-xr-x 0:0", "/etc/passwd": "-rw-r--r-- 0:0", "/proc/self": "dr-xr-xr-x 1234:2345", "/sys/kernel": "drwxr-xr-x 0:0",
			"/dev/null": device, "/dev/zero": device, "/dev/full": device, "/dev/random": device, "/dev/urandom": device,
			"/dev/tty": device, "/dev/ptmx": device, "/dev/pts": "drwxr-xr-x 0:0", "/dev/shm": "dtrwxrwxrwx 0:0",
			"/dev/fd": "dr-x------ 1234:2345", "/dev/stdout": "prw------- 1234:2345",
		},
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}

	orphan := call[int](t, http.MethodPost, url+"/orphan", "")
	eventually(t, "the orphan to be reaped", func() bool {
		response, _ := send(t, http.MethodGet, fmt.Sprintf("%s/file?path=/proc/%d/status", url, orphan), "")
		return response.StatusCode != http.StatusOK
	})
}

func TestRunPassesTrafficUntouched(t *testing.T) {
	t.Parallel()
	url := vmCommand(t, "run", probe.path(t)).start().url()

	const uri = "/request/a%2Fb?x=1;y=%20"
	seen := call[struct {
		Method, URI, Host string
		Header            http.Header
		Size              int
	}](t, "PROPFIND", url+uri, strings.Repeat("x", 3<<20), "X-Odd", "1", "X-Odd", "2", "Host", "elsewhere.example")
	if seen.Method != "PROPFIND" || seen.URI != uri || seen.Host != "elsewhere.example" || seen.Size != 3<<20 || len(seen.Header["X-Odd"]) != 2 {
		t.Errorf("the server saw %+v", seen)
	}
	if pad := connect(t, url+"/ws").step(`{"pad":2000000}`).Pad; len(pad) != 2000000 {
		t.Errorf("a large message arrived with %d bytes", len(pad))
	}
	wantStreaming(t, url)
}

// wantStreaming sends a body in pieces, each only after the last came back.
func wantStreaming(t *testing.T, url string) {
	t.Helper()
	body, sender := io.Pipe()
	defer sender.Close()
	request, err := http.NewRequestWithContext(bounded(t), http.MethodPost, url+"/stream", io.MultiReader(strings.NewReader("one"), body))
	check(t, err)
	response, err := http.DefaultClient.Do(request)
	check(t, err)
	defer response.Body.Close()
	for _, pieces := range [][2]string{{"one", "two"}, {"two", "end"}} {
		got := make([]byte, 3)
		if _, err := io.ReadFull(response.Body, got); err != nil || !bytes.Equal(got, []byte(pieces[0])) {
			t.Fatalf("the stream gave %q, %v; want %q", got, err, pieces[0])
		}
		_, err = io.WriteString(sender, pieces[1])
		check(t, err)
	}
}

func TestRunColdWithOptions(t *testing.T) {
	t.Parallel()
	cache := t.TempDir()
	envFile := filepath.Join(writeTree(t, map[string]string{"env": "\ufeff# a comment\r\nexport QUOTED=\"a $b\"\r\nREPLACED=file\r\n"}), "env")
	p := vmCommand(t, "run", probe.path(t), "--cold", "--ip", "10.9.8.1", "--disk", "32MiB", "--env-file", envFile,
		"-e", "REPLACED=flag", "-e", "INHERITED", "--", "sidecar", "127.0.0.1:7860").withOwnCache(cache).withEnv("INHERITED=s3cret").start()

	// The server is on the guest's loopback, on a port that nothing hints at, behind a healthy sidecar.
	url := p.url()
	got := get[self](t, url+"/self")
	for _, want := range []string{"QUOTED=a $b", "REPLACED=flag", "INHERITED=s3cret", "GREETING=hello world"} {
		if !slices.Contains(got.Env, want) {
			t.Errorf("%s is not in %q", want, got.Env)
		}
	}
	wantPhrases(t, get[string](t, url+"/file?path=/etc/hosts"), "10.9.8.1\topenenvvm")
	wantStreaming(t, url)
	for _, file := range []string{"cmdline", "environ"} {
		if text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/%s", p.children()[0], file)); bytes.Contains(text, []byte("s3cret")) {
			t.Errorf("the VMM's %s has a variable's value", file)
		}
	}
	if snapshots := withoutJailDisks(cached(cache, "snapshots/*")); len(snapshots) > 0 {
		t.Errorf("--cold left %v", snapshots)
	}

	_, full := send(t, http.MethodPut, url+"/file?path=/work/large", strings.Repeat("x", 33<<20))
	wantPhrases(t, full, "no space left")
	get[observation](t, url+"/state")
}

func TestRunWarmsWithAResetOnlyWhenAsked(t *testing.T) {
	t.Parallel()
	url := vmCommand(t, "run", probe.path(t), "--warmup", "reset").start().url()
	if got := get[observation](t, url+"/state"); got.Resets != 1 || got.Steps != 0 {
		t.Errorf("want one reset and no step, got %+v", got)
	}
	if got := startPool(t, probe, "--warmup", "every").connect().reset(); got.Resets != 3 {
		t.Errorf("want a reset before the snapshot, one in the standby and the session's own, got %+v", got)
	}
}

func TestRunExplainsAServerThatFails(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		args    []string
		status  int
		phrases []string
	}{
		"exits":              {[]string{"--", "exit", "7"}, 7, []string{"status 7", "| about to exit", "| last words"}},
		"runs out of memory": {[]string{"--", "hog"}, 137, []string{"out of memory", "192 MiB", "--memory", "| allocating"}},
		"never listens": {
			[]string{"--boot-timeout", fmt.Sprint(40**slowdown, "s"), "--", "sleep", "1h"}, 1,
			[]string{"never listened", "--boot-timeout", "| sleeping"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			cache := t.TempDir()
			p := vmCommand(t, "run", probe.path(t), c.args...).withOwnCache(cache)
			if status := p.fails(c.phrases...); status != c.status {
				t.Errorf("exit status %d, want %d", status, c.status)
			}
			if strings.Contains(p.output(), "\x1b") {
				t.Error("the guest's escape sequences reached the terminal")
			}
			if left := append(cached(cache, "vms/*"), withoutJailDisks(cached(cache, "snapshots/*/*"))...); len(left) > 0 {
				t.Errorf("left behind: %v", left)
			}
		})
	}

	t.Run("exits while serving", func(t *testing.T) {
		t.Parallel()
		p := vmCommand(t, "run", probe.path(t)).start()
		connect(t, p.url()+"/ws").write(`{"type":"step","data":{"exit":9}}`)
		if status := p.hasFailed("status 9"); status != 9 {
			t.Errorf("exit status %d, want 9", status)
		}
	})
}
