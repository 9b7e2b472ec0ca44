//go:build linux

package firecracker

import (
	"context"
	"encoding/json"
	"net"
	"net/http"
	"net/http/httptest"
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
	for _, c := range []struct {
		release, kernel string
		hasCET          bool
		needed          string
	}{
		{"1.6.0", "6.1.0-18-amd64", false, "1.8 or later"},
		{"1.8.0", "6.12.9", true, ""},
		{"1.15.1", "6.18.0", false, ""},
		{"1.16.0", "6.18.3-generic", true, "1.16.1 or later"},
		{"1.15.2", "7.0.0", true, "1.16.1 or later"},
		{"1.16.1", "6.18.3", true, ""},
		{"1.17.0-dev", "6.18.3", true, ""},
	} {
		err := stub(t, c.release).require(toRun(identity.Linux{Release: c.kernel}, c.hasCET))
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
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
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
		}))
		m := &machine{engine: stub(t, "1.16.1"), dir: dir}
		m.api.dial = func(context.Context) (net.Conn, error) { return net.Dial("tcp", server.Listener.Addr().String()) }
		if err := m.SaveDevices(t.Context()); err != nil || !slices.Equal(asked, want) {
			t.Errorf("asked for %q, with the error %v; want %q", asked, err, want)
		}
		m.api.close()
		server.Close()
		_ = dir.Close()
	}
}

// An older Firecracker refuses a field that it does not know, and so would not boot.
func TestFreePagesAreReportedOnlyToAFirecrackerThatKnowsOfThem(t *testing.T) {
	for release, want := range map[string]bool{"1.13.2": false, "1.14.0": true, "1.16.1": true} {
		requests := stub(t, release).bootRequests(vmm.Config{}, nil)
		if got := slices.ContainsFunc(requests, func(r request) bool { return r.body["free_page_reporting"] == true }); got != want {
			t.Errorf("%s is sent %v", release, requests)
		}
	}
}
