//go:build linux

package test

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path"
	"runtime"
	"strings"
	"testing"
)

type finding struct{ Name, Status, Message, Remedy string }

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
	for name, want := range map[string]string{"docker": "warn", "firecracker": "warn", "qemu": "fail", "disk": "fail"} {
		if found[name].Status != want || status != 1 {
			t.Errorf("exit status %d, and %s is %+v", status, name, found[name])
		}
	}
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
