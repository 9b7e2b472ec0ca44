//go:build linux

package test

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"debug/elf"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
)

type finding struct {
	Name, Status, Message, Remedy string
	Seconds                       float64 `json:"duration_s"`
}

func examined(t *testing.T, p *process) (byName map[string]finding, status int) {
	var stdout bytes.Buffer
	var findings []finding
	p.cmd.Args, p.cmd.Stdout = append(p.cmd.Args, "--json"), &stdout
	status = p.start().wait()
	check(t, json.Unmarshal(stdout.Bytes(), &findings))
	byName = map[string]finding{}
	for _, f := range findings {
		byName[f.Name] = f
		if (f.Status == "warn" || f.Status == "fail") == (f.Remedy == "") {
			t.Errorf("a fault needs a remedy, and nothing else does: %+v", f)
		}
	}
	return byName, status
}

func TestDoctorFindsWhatIsWrong(t *testing.T) {
	t.Parallel()
	needVMM(t)
	found, status := examined(t, openenvvm(t, "doctor"))
	passing := []string{"network", "cgroups"}
	if *vmm == "firecracker" {
		passing = append(passing, "kvm", "firecracker", "jailer")
	}
	for _, name := range passing {
		if found[name].Status != "pass" || status != 0 {
			t.Errorf("exit status %d, and %s is %+v", status, name, found[name])
		}
	}
	found, status = examined(t, openenvvm(t, "doctor").withOwnCache(smallDisk(t)).withEnv("PATH=/nowhere", "OPENENVVM_FIRECRACKER=", "DOCKER_HOST=unix://"+t.TempDir()+"/none"))
	for name, want := range map[string]string{"docker": "warn", "firecracker": "warn", "qemu": "fail", "disk": "fail", "reflinks": "warn"} {
		if found[name].Status != want || status != 1 {
			t.Errorf("exit status %d, and %s is %+v", status, name, found[name])
		}
	}
}

// doctorBoot describes "doctor --boot" with no engine, and returns its cache, which has only the kernels that other tests fetched.
func doctorBoot(t *testing.T, flags ...string) (p *process, cache string) {
	needVMM(t)
	cache = t.TempDir()
	check(t, os.Mkdir(cache+"/uid0", 0o700))
	check(t, os.Symlink(os.Getenv(cacheVariable)+"/uid0/kernels", cache+"/uid0/kernels"))
	p = openenvvm(t, append([]string{"doctor", "--boot", "--vmm", *vmm}, flags...)...)
	return p.withOwnCache(cache).withEnv("DOCKER_HOST=unix://" + cache + "/none"), cache
}

func wantOnlyKernels(t *testing.T, cache string) {
	t.Helper()
	check(t, filepath.WalkDir(cache, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() && entry.Name() != "kernels" {
			t.Errorf("it left %s", path)
		}
		return err
	}))
}

func TestDoctorBootsRestoresAndForksAGuest(t *testing.T) {
	t.Parallel()
	probe.path(t)
	p, cache := doctorBoot(t, "--kernel", *kernel)
	found, status := examined(t, p)
	for _, name := range []string{"vmm", "kernel", "package", "boot", "save", "restore", "write", "fork", "memory", "files"} {
		if f := found[name]; f.Status != "pass" || f.Seconds <= 0 || status != 0 {
			t.Errorf("exit status %d, and %s is %+v", status, name, f)
		}
	}
	if found["docker"].Status != "warn" {
		t.Errorf("it reached an engine: %+v", found["docker"])
	}
	wantPhrases(t, found["openenvvm"].Message+found["host"].Message, runtime.GOARCH, strings.TrimSpace(read(t, "/proc/sys/kernel", "osrelease")))
	if *vmm == "firecracker" {
		wantPhrases(t, found["vmm"].Message, "firecracker on KVM", "with its jailer")
	}
	wantOnlyKernels(t, cache)
}

func TestDoctorBootsWithoutRootOrNetwork(t *testing.T) {
	t.Parallel()
	pkg := probe.path(t)
	if !sealed(t) {
		return
	}
	home, err := os.MkdirTemp(*workDir, "doctor-")
	check(t, err)
	t.Cleanup(func() { check(t, os.RemoveAll(home)) })
	check(t, os.Chown(home, int(nobody.Uid), int(nobody.Gid)))
	tunFor(t, 0o666)
	p, _ := doctorBoot(t, "--kernel", filepath.Join(pkg, "vmlinux"))
	p.cmd.SysProcAttr.Credential = &syscall.Credential{Uid: nobody.Uid, Gid: nobody.Gid, Groups: kvmGroups()}
	p.withOwnCache(home).succeeds().await(`pass +files +\d+\.\d{3} s: `)
	wantOnlyKernels(t, home)
}

func TestDoctorNamesTheStepThatFailed(t *testing.T) {
	t.Parallel()
	pkg := probe.path(t)
	if _, err := os.Stat(filepath.Join(pkg, "modules.tar")); err != nil {
		t.Skip("this kernel needs no modules, so it cannot be made to lack them")
	}
	alone := writeTree(t, map[string]string{"vmlinux": read(t, pkg, "vmlinux")})
	p, cache := doctorBoot(t, "--kernel", alone+"/vmlinux")
	if status := p.fails(`the step "boot" failed`); status != 1 {
		t.Errorf("exit status %d", status)
	}
	p.await(`(?s)\nfail +boot .*\n +\| [^\n]*found no disks.*\n +What to do: Leave out any --kernel`)
	wantOnlyKernels(t, cache)
}

// haltingKernel returns the path of an x86 kernel like the package's, whose every instruction halts.
func haltingKernel(t *testing.T, pkg string) string {
	original := read(t, pkg, "vmlinux")
	parsed, err := elf.NewFile(strings.NewReader(original))
	check(t, err)
	image := []byte(original)
	for _, segment := range parsed.Progs {
		if segment.Type == elf.PT_LOAD && segment.Flags&elf.PF_X != 0 {
			copy(image[segment.Off:], bytes.Repeat([]byte{0xf4}, int(segment.Filesz)))
		}
	}
	// A note tells the VMM where to enter.
	note := parsed.Progs[slices.IndexFunc(parsed.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_NOTE })]
	copy(image[note.Off:], original[note.Off:][:note.Filesz])
	return writeTree(t, map[string]string{"vmlinux": string(image)}) + "/vmlinux"
}

func TestDoctorCleansUpWhenItIsInterrupted(t *testing.T) {
	t.Parallel()
	if runtime.GOARCH != "amd64" {
		t.Skip("the kernel that hangs is x86 code")
	}
	p, cache := doctorBoot(t, "--verbose", "--kernel", haltingKernel(t, probe.path(t)))
	p.start().await("Trying a guest: boot")
	var vmms []int
	eventually(t, "a VMM", func() bool { vmms = p.children(); return len(vmms) > 0 })
	p.signal(syscall.SIGINT)
	if status := p.hasFailed("interrupted"); status != 130 || slices.ContainsFunc(vmms, isRunning) {
		t.Errorf("exit status %d, or one of %v still runs", status, vmms)
	}
	p.await(`\nfail +boot `)
	wantOnlyKernels(t, cache)
}

func TestDoctorInstallsOnlyAReleaseWithItsDigest(t *testing.T) {
	t.Parallel()
	suffix := "-v1.16.1-" + map[string]string{"amd64": "x86_64", "arm64": "aarch64"}[runtime.GOARCH]
	var release bytes.Buffer
	zipped := gzip.NewWriter(&release)
	out := tar.NewWriter(zipped)
	for _, name := range []string{"firecracker" + suffix + ".debug", "firecracker" + suffix, "jailer" + suffix} {
		script := "#!/bin/sh\necho Firecracker v1.16.1 # " + name + "\n"
		check(t, out.WriteHeader(&tar.Header{Name: "release" + suffix + "/" + name, Size: int64(len(script))}))
		_, err := out.Write([]byte(script))
		check(t, err)
	}
	check(t, errors.Join(out.Close(), zipped.Close()))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch name := path.Base(r.URL.Path); {
		case name == "firecracker"+suffix+".tgz.sha256.txt":
			fmt.Fprintf(w, "%x  %s\n", sha256.Sum256(release.Bytes()), strings.TrimSuffix(name, ".sha256.txt"))
		case name != "firecracker"+suffix+".tgz":
			http.NotFound(w, r)
		case strings.HasPrefix(r.URL.Path, "/altered/"):
			_, _ = w.Write(append(release.Bytes(), 0))
		default:
			_, _ = w.Write(release.Bytes())
		}
	}))
	defer server.Close()
	dir := writeTree(t, map[string]string{"firecracker": "the old one"})
	install := func(mirror string, flags ...string) *process {
		return openenvvm(t, append([]string{"doctor", "--install", "--dir", dir}, flags...)...).withEnv("OPENENVVM_FIRECRACKER_RELEASES="+server.URL+mirror, "OPENENVVM_FIRECRACKER=", "PATH="+dir+":"+os.Getenv("PATH"))
	}

	install("/altered").fails("SHA-256", "nothing was installed")
	install("/sound", "--firecracker-version", "1.0.0").fails("404", "--firecracker-version")
	if got := names(t, dir); len(got) != 1 || read(t, dir, "firecracker") != "the old one" {
		t.Errorf("the failures left %v", got)
	}
	found, _ := examined(t, install("/sound"))
	wantPhrases(t, found["firecracker"].Message+read(t, dir, "firecracker")+read(t, dir, "jailer"), "version 1.16", "# firecracker"+suffix+"\n", "# jailer"+suffix)
}
