//go:build linux

package firecracker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/openenvvm/openenvvm/internal/network"
	"github.com/openenvvm/openenvvm/internal/vm/vmm"
)

// fakeMachine returns a machine whose API is handler, and the count of its connections.
func fakeMachine(t *testing.T, handler http.HandlerFunc) (_ *machine, dials *int) {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	dials = new(int)
	m := &machine{engine: stub(t, "1.16.1"), api: newAPI(func(ctx context.Context) (net.Conn, error) {
		*dials++
		if _, limited := ctx.Deadline(); limited {
			t.Error("the request has a time-out that its caller did not set")
		}
		return net.Dial("tcp", server.Listener.Addr().String())
	})}
	t.Cleanup(m.api.connection.close)
	return m, dials
}

// Firecracker refuses a field that it does not know, most nulls, and a body in chunks.
func TestRequestsHoldOnlyWhatFirecrackerTakes(t *testing.T) {
	var got []string
	m, dials := fakeMachine(t, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		if r.ContentLength != int64(len(body)) || r.Header.Get("Content-Type") != "application/json" {
			t.Errorf("%s has the length %d and the headers %v", r.URL, r.ContentLength, r.Header)
		}
		got = append(got, fmt.Sprint(r.Method, " ", r.URL, " ", strings.TrimSpace(string(body))))
		w.WriteHeader(http.StatusNoContent)
	})
	ctx, loaded := t.Context(), errors.New("loaded")
	config := vmm.Config{}
	config.VCPUs, config.MemoryMiB = 2, 256
	if err := errors.Join(m.boot(ctx, config, []string{"b", "--", "a"}), m.Pause(ctx), m.Save(ctx), m.Resume(ctx)); err != nil {
		t.Fatal(err)
	}
	if err := m.Load(ctx, func() error { return loaded }); !errors.Is(err, loaded) {
		t.Fatal(err)
	}
	want := []string{
		`PUT /machine-config {"mem_size_mib":256,"vcpu_count":2}`,
		fmt.Sprintf(`PUT /boot-source {"boot_args":"b -- a","initrd_path":%q,"kernel_image_path":%q}`, vmm.InitramfsFile, vmm.KernelFile),
		fmt.Sprintf(`PUT /network-interfaces/eth0 {"guest_mac":%q,"host_dev_name":%q,"iface_id":"eth0"}`, network.GuestMAC, network.TapName),
		`PUT /drives/root {"drive_id":"root","is_read_only":true,"is_root_device":false,"path_on_host":"root.ext4"}`,
		`PUT /drives/scratch {"drive_id":"scratch","is_read_only":false,"is_root_device":false,"path_on_host":"scratch.ext4"}`,
		`PUT /balloon {"amount_mib":0,"deflate_on_oom":false,"free_page_reporting":true}`,
		`PUT /actions {"action_type":"InstanceStart"}`,
		`PATCH /vm {"state":"Paused"}`,
		fmt.Sprintf(`PUT /snapshot/create {"mem_file_path":%q,"snapshot_path":%q,"snapshot_type":"Full"}`, vmm.MemoryFile, vmm.StateFile),
		`PATCH /vm {"state":"Resumed"}`,
		fmt.Sprintf(`PUT /snapshot/load {"mem_file_path":%q,"snapshot_path":%q}`, vmm.MemoryFile, vmm.StateFile),
	}
	if diff := cmp.Diff(want, got); diff != "" || *dials != 1 {
		t.Errorf("over %d connections (-want +got):\n%s", *dials, diff)
	}
}

func TestAFirecrackerThatKnowsNoFreePageReportingGetsNoBalloon(t *testing.T) {
	m, _ := fakeMachine(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/balloon" {
			w.WriteHeader(http.StatusBadRequest)
			return
		}
		w.WriteHeader(http.StatusNoContent)
	})
	m.engine = stub(t, "1.13.2")
	if err := m.boot(t.Context(), vmm.Config{}, nil); err != nil {
		t.Error(err)
	}
}

func TestAnyOtherReplyIsAnErrorAndSpoilsNoLaterRequest(t *testing.T) {
	for _, c := range []struct {
		status     int
		body, want string
	}{
		{http.StatusBadRequest, `{"fault_message": "It is not running."}`, "It is not running."},
		{http.StatusInternalServerError, "not JSON", "500 Internal Server Error"},
		{http.StatusOK, "{}", "200 OK"},
		{http.StatusTemporaryRedirect, "", "307 Temporary Redirect"},
		{http.StatusBadRequest, `{"fault_message": "` + strings.Repeat("x", maxReply) + `"}`, "unexpected EOF"},
	} {
		m, _ := fakeMachine(t, func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path != "/vm" {
				w.WriteHeader(http.StatusNoContent)
				return
			}
			w.Header().Set("Location", "/elsewhere")
			w.WriteHeader(c.status)
			_, _ = io.WriteString(w, c.body)
		})
		if err := m.Pause(t.Context()); err == nil || err.Error() != "firecracker: "+c.want {
			t.Errorf("got %.200v, want %s", err, c.want)
		}
		if err := m.Save(t.Context()); err != nil {
			t.Errorf("after %s: %.200v", c.want, err)
		}
	}
}

func TestACancelledRequestGivesItsCause(t *testing.T) {
	cause := errors.New("the session has ended")
	ctx, cancel := context.WithCancelCause(t.Context())
	m, _ := fakeMachine(t, func(_ http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		cancel(cause)
		<-r.Context().Done()
	})
	if err := m.Save(ctx); !errors.Is(err, cause) {
		t.Errorf("got %v", err)
	}
}
