//go:build linux

package test

import (
	"crypto/rand"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
)

const noLimits = "VMMs run without cgroup limits"

func needSystemd(t *testing.T) {
	t.Helper()
	needVMM(t)
	if !isThere("/run/systemd/system") || !isThere("/sys/fs/cgroup/cgroup.controllers") {
		t.Skip(`needs systemd with cgroup v2, which "make test-kvm" boots where there is no KVM`)
	}
}

func systemctl(t *testing.T, args ...string) string {
	t.Helper()
	output, err := exec.CommandContext(bounded(t), "systemctl", args...).CombinedOutput()
	if err != nil {
		t.Fatalf("systemctl %v: %v: %s", args, err, output)
	}
	return strings.TrimSpace(string(output))
}

// startUnit serves a package under the shipped unit, of which only the paths are changed. Its process follows the unit's log.
func startUnit(t *testing.T, pkg, flags string) (p poolProcess, unit string) {
	name := "openenvvm-test-" + strings.ToLower(rand.Text()[:8])
	template, unit := "/run/systemd/system/"+name+"@.service", name+"@env.service"
	dir := writeTree(t, map[string]string{"log": "", "env.conf": fmt.Sprintf(
		"PACKAGE='%s'\nFLAGS=--port 0 --vmm %s --boot-timeout %v %s\n%s=%s\nOPENENVVM_FIRECRACKER=%s\n",
		pkg, *vmm, startPatience(), flags, cacheVariable, os.Getenv(cacheVariable), os.Getenv("OPENENVVM_FIRECRACKER"))})
	text := strings.NewReplacer("/usr/bin/openenvvm", binary, "/etc/openenvvm/", dir+"/", "[Service]\n", "[Service]\nStandardOutput=append:"+dir+"/log\n").
		Replace(read(t, "../deploy/systemd/openenvvm-pool@.service"))
	check(t, os.WriteFile(template, []byte(text), 0o644))
	t.Cleanup(func() {
		_ = exec.Command("systemctl", "kill", "--kill-whom", "main", "--signal", "INT", unit).Run() // a second signal cuts the drain short
		check(t, exec.Command("systemctl", "stop", unit).Run())
		check(t, os.Remove(template))
	})
	systemctl(t, "start", unit)
	follower := openenvvm(t)
	follower.cmd = exec.Command("tail", "--follow", "--lines", "+1", "--pid", systemctl(t, "show", "--value", "--property", "MainPID", unit), dir+"/log")
	follower.cmd.Stdout = follower
	return poolProcess{follower.start(), follower.url()}, unit
}

// under has another program start the command.
func (p *process) under(program ...string) *process {
	path, err := exec.LookPath(program[0])
	check(p.t, err)
	p.cmd.Path, p.cmd.Args = path, append(program, p.cmd.Args...)
	return p
}

func serving(p *process) poolProcess { return poolProcess{p.start(), p.url()} }

// wantLastingLimits returns the cgroup of a VM, which must have its limits before and after a reload.
func wantLastingLimits(t *testing.T, p poolProcess, reload func()) string {
	t.Helper()
	before := p.create().PID
	reload()
	var group string
	for _, pid := range []int{before, p.create().PID} {
		group = cgroupOf(t, pid, "memory")
		for file, want := range map[string]string{"cpu.max": "200000 100000\n", "memory.max": fmt.Sprintln(518 << 20), "pids.max": "257\n"} {
			if got, _ := os.ReadFile(filepath.Join(group, file)); string(got) != want {
				t.Errorf("%s in %s is %q, want %q", file, group, got, want)
			}
		}
	}
	// A slice's cgroup is systemd's to change, and only a unit's can be delegated.
	if !regexp.MustCompile(`\.(scope|service)/[^.]+$`).MatchString(group) {
		t.Errorf("the VM's cgroup %s is in no unit", group)
	}
	parent, _ := strconv.Atoi(statusField(t, before, "PPid"))
	if gateway := cgroupOf(t, parent, "cpu"); filepath.Dir(gateway) == filepath.Dir(group) {
		t.Errorf("the pool's cgroup %s is beside each VM's, and so gets one VM's share of the CPUs", gateway)
	}
	return group
}

func TestVMsKeepTheirLimitsUnderSystemd(t *testing.T) {
	pkg := probe.path(t)
	needSystemd(t)
	reload := func() { systemctl(t, "daemon-reload") }
	pool := func(t *testing.T) *process { return vmCommand(t, "pool", pkg, "-n", "0") }
	// The shell stays, so that the pool is not alone in its cgroup. The trap passes signals on.
	shell := []string{"sh", "-c", `"$@" & trap 'kill $!' TERM INT; while kill -0 $!; do wait; done`, "sh"}

	t.Run("sudo from a login shell", func(t *testing.T) {
		if !strings.Contains(read(t, "/proc/self/cgroup"), "/session-") {
			t.Skip("the tests were not started from a login session")
		}
		wantPhrases(t, wantLastingLimits(t, serving(pool(t)), reload), "/user.slice/")
	})
	t.Run("the shipped unit", func(t *testing.T) {
		p, unit := startUnit(t, pkg, "-n 0")
		wantPhrases(t, wantLastingLimits(t, p, reload), "/"+unit+"/")
	})
	t.Run("a limited scope that is delegated", func(t *testing.T) {
		unit := "openenvvm-test-" + rand.Text()
		p := serving(pool(t).under(shell...).under("systemd-run", "--scope", "--unit", unit, "-p", "MemoryMax=3G", "-p", "Delegate=yes"))
		wantPhrases(t, wantLastingLimits(t, p, reload), "/"+unit+".scope/")
	})
	t.Run("a limited scope that is not", func(t *testing.T) {
		unit := "openenvvm-test-" + rand.Text()
		p := serving(pool(t).under(shell...).under("systemd-run", "--scope", "--unit", unit, "-p", "MemoryMax=3G"))
		if group := cgroupOf(t, p.create().PID, "memory"); filepath.Base(group) != unit+".scope" {
			t.Errorf("the VM left its scope for %s", group)
		}
		wantPhrases(t, p.output(), noLimits, "Delegate=yes")
	})
	t.Run("no root", func(t *testing.T) {
		uid, _ := strconv.Atoi(os.Getenv("SUDO_UID"))
		gid, _ := strconv.Atoi(os.Getenv("SUDO_GID"))
		runtimeDir := fmt.Sprint("/run/user/", uid)
		if uid == 0 || !isThere(runtimeDir+"/bus") {
			t.Skip("the tests were not started with sudo by a user who is logged in")
		}
		cache := filepath.Join(*workDir, "user's cache")
		check(t, os.MkdirAll(cache, 0o755))
		check(t, os.Chown(cache, uid, gid))
		asUser := func(p *process) *process {
			p.cmd.SysProcAttr.Credential = &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid), Groups: kvmGroups()}
			return p.withEnv("XDG_RUNTIME_DIR=" + runtimeDir).withOwnCache(cache)
		}
		group := wantLastingLimits(t, serving(asUser(pool(t))), func() {
			reload()
			systemctl(t, "--user", "--machine", os.Getenv("SUDO_USER")+"@", "daemon-reload")
		})
		wantPhrases(t, group, fmt.Sprintf("/user@%d.service/", uid))
		wantPhrases(t, serving(asUser(pool(t)).withEnv("XDG_RUNTIME_DIR=", "DBUS_SESSION_BUS_ADDRESS=")).output(), noLimits)
	})
}

func TestTheUnitServesARealEnvironment(t *testing.T) {
	t.Parallel()
	env := codingEnv
	if *benchSource != "" {
		env = measured()
	}
	pkg := env.path(t)
	needSystemd(t)
	p, unit := startUnit(t, pkg, "-n 1 --egress none")
	wantPhrases(t, python(t, "testdata/whole_episodes.py", p.base, *sourceStep), "were isolated", "a fork carried on", "a checkpoint carried on")
	s := p.create()
	defer p.delete(s.ID)
	wantPhrases(t, cgroupOf(t, s.PID, "memory"), "/"+unit+"/")
	if *vmm == "firecracker" && isThere(fmt.Sprintf("/proc/%d/root/etc", s.PID)) {
		t.Error("Firecracker is in no jail")
	}
}
