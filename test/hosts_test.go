//go:build linux

package test

import (
	"cmp"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/vishvananda/netlink"
)

// A pod's /proc/sys is read-only, so IPv6 cannot be turned off there.
func TestALongEpisodeForksWithProcSysReadOnly(t *testing.T) {
	t.Parallel()
	probe.path(t)
	if !sealed(t) {
		return
	}
	check(t, netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lo"}}))
	check(t, syscall.Mount("/proc/sys", "/proc/sys", "", syscall.MS_BIND, ""))
	check(t, syscall.Mount("", "/proc/sys", "", syscall.MS_BIND|syscall.MS_REMOUNT|syscall.MS_RDONLY, ""))
	p := startPool(t, probe, "-n", "0")
	parent := p.connect()
	parent.reset()
	// Memory that takes long to patch gives a stray frame its chance.
	call[any](t, http.MethodPut, p.describe(parent.id).URL+"/file?path=/dev/shm/big", strings.Repeat("x", 16<<20))
	for round := 1; round <= 3; round++ {
		// The network's rings have 256 entries, so these take them all the way round.
		const steps = 100
		for range steps {
			parent.step(`{}`)
		}
		for _, child := range p.fork(parent.id, `{"count":2}`) {
			if seen := connect(t, child.URL+"/ws").step(`{}`); seen.Steps != round*steps+1 {
				t.Errorf("in round %d a child saw %+v", round, seen)
			}
			p.delete(child.ID)
		}
	}
}

// large has memory on both sides of the hole below 4 GiB.
var large = newFixture("large", probeSource, "--memory", "3200", "--vcpus", "2")

func TestAGuestOfOver3GiBAndTwoCPUsForks(t *testing.T) {
	t.Parallel()
	p := startPool(t, large, "-n", "0")
	parent := p.connect()
	parent.reset()
	parent.step(`{"note":"high"}`)
	child := p.fork(parent.id, "")[0]
	file := func(path string) string { return get[string](t, child.URL+"/file?path="+path) }
	// Linux takes pages from the highest zone first, so the note is up there.
	pages, _ := strconv.Atoi(regexp.MustCompile(`(?s)zone +Normal.*?present +(\d+)`).FindStringSubmatch(file("/proc/zoneinfo"))[1])
	if cpus := file("/sys/devices/system/cpu/online"); cpus != "0-1\n" || pages == 0 {
		t.Errorf("the child has the CPUs %q, and %d pages above 4 GiB", cpus, pages)
	}
	if seen := connect(t, child.URL+"/ws").step(`{}`); seen.Note != "high" || seen.Steps != 2 || parent.step(`{}`).Steps != 2 {
		t.Errorf("the child saw %+v", seen)
	}
}

func TestACacheThatIsMountedNodevAndNoexecServes(t *testing.T) {
	t.Parallel()
	o := operator{t, diskOf(t, "700m")}
	check(t, syscall.Mount("", o.cache, "", syscall.MS_REMOUNT|syscall.MS_NODEV|syscall.MS_NOEXEC|syscall.MS_NOSUID, ""))
	p := o.startPool("-n", "0")
	s := p.connect()
	s.reset()
	if seen := connect(t, p.fork(s.id, "")[0].URL+"/ws").step(`{}`); seen.Resets != 1 || strings.Contains(p.output(), "without its jailer") {
		t.Errorf("a fork saw %+v", seen)
	}
	if strings.Contains(read(t, "/proc/self/mountinfo"), o.cache+"/") {
		t.Error("a jail's mount is in the host's sight")
	}
}

func TestReinstallingTheVMMKeepsSnapshotsAndCheckpoints(t *testing.T) {
	t.Parallel()
	needTime(t)
	pkg := probe.path(t)
	needVMM(t)
	program := "qemu-system-" + map[string]string{"amd64": "x86_64", "arm64": "aarch64"}[runtime.GOARCH]
	env, kind := []string{}, "qemu"
	// The VMM's user must be able to reach it.
	prefix, err := os.MkdirTemp(*workDir, "vmm-")
	dir := prefix + "/bin"
	check(t, cmp.Or(err, os.Chmod(prefix, 0o755), os.Mkdir(dir, 0o755)))
	if *vmm == "firecracker" {
		program, kind = cmp.Or(os.Getenv("OPENENVVM_FIRECRACKER"), "firecracker"), "firecracker"
		env = append(env, "OPENENVVM_FIRECRACKER="+filepath.Join(dir, filepath.Base(program)))
	}
	program, err = exec.LookPath(program)
	check(t, err)
	// QEMU looks for its modules and firmware beside its own folder.
	for _, name := range []string{"lib", "share"} {
		check(t, os.Symlink(filepath.Join(filepath.Dir(program), "..", name), filepath.Join(prefix, name)))
	}
	env = append(env, "PATH="+dir+":"+filepath.Dir(program)+":"+os.Getenv("PATH"), cacheVariable+"="+t.TempDir())
	startWith := func(bytes string) poolProcess {
		check(t, os.WriteFile(dir+"/new", []byte(bytes), 0o755))
		check(t, os.Rename(dir+"/new", filepath.Join(dir, filepath.Base(program))))
		return serving(vmCommand(t, "pool", pkg, "-n", "0", "--vmm", kind).withEnv(env...))
	}

	p := startWith(read(t, program))
	s := p.connect()
	s.reset()
	s.step(`{"note":"kept"}`)
	saved := p.checkpoint(s.id)

	p = startWith(read(t, program))
	if seen := connect(t, p.resume(saved.ID).URL+"/ws").step(`{}`); seen.Note != "kept" || strings.Contains(p.output(), booting) {
		t.Errorf("the snapshot was taken again, or the episode saw %+v", seen)
	}
	wantPhrases(t, fmt.Sprint(startWith(read(t, program)+"another build").checkpoints()), "a change to the VMM")
}
