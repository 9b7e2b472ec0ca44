//go:build linux

package firecracker

import (
	"encoding/json"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/openenvvm/openenvvm/internal/host/identity"
	"github.com/openenvvm/openenvvm/internal/vm/vmm"
)

func stub(t *testing.T, release string) *Firecracker {
	path := filepath.Join(t.TempDir(), "firecracker")
	if err := os.WriteFile(path, []byte("#!/bin/sh\necho Firecracker v"+release+"\n"), 0o755); err != nil {
		t.Fatal(err)
	}
	t.Setenv(Variable, path)
	f, err := Find()
	if err != nil {
		t.Fatal(err)
	}
	return f
}

func TestEachHostGetsAVersionThatWorksThere(t *testing.T) {
	x86, arm, lenient := host{arch: "amd64"}, host{arch: "arm64"}, host{arch: "amd64", allowsClockJumps: true}
	withCET := func(h host, kernel string) host {
		h.hasCET, h.kernel = true, identity.Linux{Release: kernel}
		return h
	}
	for _, c := range []struct {
		release string
		host    host
		needed  string
	}{
		{"1.6.0", x86, "1.14.4 or later"},
		{"1.12.1", arm, "1.14.4 or later"},
		{"1.12.1", lenient, "1.14.4 or later"},
		{"1.13.2", x86, "1.14.4 or later"},
		{"1.13.2", arm, ""},
		{"1.13.2", lenient, ""},
		{"1.14.0", arm, ""},
		{"1.14.0", lenient, ""},
		{"1.14.3", x86, clockJumpsVariable + "=1); 1.14.4 or later"},
		{"1.14.4", withCET(x86, "6.12.9"), ""},
		{"1.15.0", x86, "1.15.1 or later"},
		{"1.15.0", arm, ""},
		{"1.15.0", lenient, ""},
		{"1.15.0", withCET(lenient, "6.18.0"), "1.16.1 or later"},
		{"1.15.1", host{arch: "amd64", kernel: identity.Linux{Release: "6.18.0"}}, ""},
		{"1.15.2", withCET(x86, "7.0.0"), "1.16.1 or later"},
		{"1.16.0", x86, ""},
		{"1.16.0", withCET(x86, "6.18.3-generic"), "1.16.1 or later"},
		{"1.16.1", withCET(x86, "6.18.3"), ""},
		{"1.17.0-dev", withCET(x86, "6.18.3"), ""},
	} {
		err := stub(t, c.release).checkVersionOn(c.host)
		explained := err != nil && strings.Contains(err.Error(), c.needed) && strings.Contains(err.Error(), "doctor --install")
		if (err == nil) != (c.needed == "") || err != nil && !explained {
			t.Errorf("%+v: got %v", c, err)
		}
	}
}

// No Firecracker yet opens the memory file first, so this one is a fake.
func TestPagesAreWrittenOnlyIfTheStateCannotBeHadAlone(t *testing.T) {
	for _, stateFirst := range []bool{true, false} {
		want := []string{"."}
		if !stateFirst {
			want = append(want, "dirty")
		}
		dir, err := os.Open(t.TempDir())
		if err != nil {
			t.Fatal(err)
		}
		var asked []string
		m, _ := fakeMachine(t, func(w http.ResponseWriter, r *http.Request) {
			var request map[string]string
			_ = json.NewDecoder(r.Body).Decode(&request)
			asked = append(asked, request["mem_file_path"])
			if stateFirst || request["mem_file_path"] != "." {
				_ = os.WriteFile(filepath.Join(dir.Name(), vmm.DevicesFile), []byte("state"), 0o600)
			}
			w.Header().Set("Content-Type", "application/json")
			if request["mem_file_path"] == "." {
				w.WriteHeader(http.StatusBadRequest)
				_, _ = w.Write([]byte(`{"fault_message": "Cannot perform open on the memory backing file: Is a directory"}`))
				return
			}
			w.WriteHeader(http.StatusNoContent)
		})
		m.dir = dir
		if err := m.SaveDevices(t.Context()); err != nil || !slices.Equal(asked, want) {
			t.Errorf("asked for %q, with the error %v; want %q", asked, err, want)
		}
		_ = dir.Close()
	}
}
