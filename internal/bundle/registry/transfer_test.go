package registry

import (
	"bytes"
	"context"
	"io"
	"log"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/google/go-containerregistry/pkg/registry"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/store/blob"
	"github.com/openenvvm/openenvvm/internal/store/cache"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func quiet(string, int64, int64) {}

// newPackage returns a package whose root disk has so many bytes that do not compress, and then some zeros.
func newPackage(t *testing.T, size int) string {
	t.Setenv(cache.Variable, t.TempDir())
	t.Setenv("DOCKER_CONFIG", t.TempDir())
	draft, err := bundle.NewDraft(filepath.Join(t.TempDir(), "package"), false)
	check(t, err)
	defer draft.Close()
	disk := make([]byte, size+5<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(disk[:size])
	check(t, os.WriteFile(draft.Path(bundle.RootfsFile), disk, 0o644))
	check(t, os.WriteFile(draft.Path(bundle.KernelFile), []byte("a kernel"), 0o644))
	check(t, draft.Commit(t.Context(), bundle.Metadata{EnvName: "test", Arch: "amd64"}, bundle.Machine{VCPUs: 1, MemoryMiB: 128}))
	return draft.Output()
}

func wantPulled(t *testing.T, ref, pkg string) {
	t.Helper()
	out := filepath.Join(t.TempDir(), "pulled")
	_, err := Pull(t.Context(), ref, out, false, quiet)
	check(t, err)
	want, _ := os.ReadFile(filepath.Join(pkg, bundle.RootfsFile))
	if got, _ := os.ReadFile(filepath.Join(out, bundle.RootfsFile)); !bytes.Equal(got, want) {
		t.Error("the root disk came back changed")
	}
}

// link counts the bytes that cross it either way, and breaks the client off at a limit.
type link struct {
	moved, limit atomic.Int64
	cut          atomic.Pointer[context.CancelFunc]
}

func (l *link) Write(p []byte) (int, error) {
	if limit := l.limit.Load(); limit > 0 && l.moved.Load() >= limit {
		(*l.cut.Load())()
		return 0, io.ErrClosedPipe
	}
	l.moved.Add(int64(len(p)))
	return len(p), nil
}

type countedResponse struct {
	http.ResponseWriter
	to io.Writer
}

func (r countedResponse) Write(p []byte) (int, error) { return r.to.Write(p) }

func serve(t *testing.T, wrap func(http.Handler) http.HandlerFunc) (ref string) {
	server := httptest.NewServer(wrap(registry.New(registry.Logger(log.New(io.Discard, "", 0)))))
	t.Cleanup(server.Close)
	return server.Listener.Addr().String() + "/env:1"
}

func TestTransfersThatAreCutHalfwayResume(t *testing.T) {
	const size = 32 << 20
	pkg, l := newPackage(t, size), &link{}
	ref := serve(t, func(open http.Handler) http.HandlerFunc {
		return func(w http.ResponseWriter, r *http.Request) {
			r.Body = io.NopCloser(io.TeeReader(r.Body, l))
			open.ServeHTTP(countedResponse{w, io.MultiWriter(l, w)}, r)
		}
	})
	cutAndRepeat := func(name string, first func(context.Context) (string, error), again func()) {
		ctx, cut := context.WithCancel(t.Context())
		defer cut()
		l.cut.Store(&cut)
		l.moved.Store(0)
		l.limit.Store(size/2 + 1<<20)
		if _, err := first(ctx); err == nil {
			t.Fatalf("the %s was not cut", name)
		}
		l.limit.Store(0)
		again()
		repeated := l.moved.Load() - size
		t.Logf("the %s sent %.1f%% of the package twice", name, 100*float64(repeated)/size)
		if repeated > size/5 {
			t.Fail()
		}
	}
	push := func(ctx context.Context) (string, error) { return Push(ctx, pkg, ref, quiet) }
	cutAndRepeat("push", push, func() { _, err := push(t.Context()); check(t, err) })
	cutAndRepeat("pull", func(ctx context.Context) (string, error) {
		return Pull(ctx, ref, filepath.Join(t.TempDir(), "cut"), false, quiet)
	}, func() { wantPulled(t, ref, pkg) })

	if left := blob.List(); len(left) != 1 || left[0].Label != bundle.KernelFile {
		t.Errorf("the cache should keep the kernel alone, and has %+v", left)
	}
}

func TestARegistryThatTakesOnlyStandardTypesGetsThose(t *testing.T) {
	pkg := newPackage(t, 1000)
	ref := serve(t, func(open http.Handler) http.HandlerFunc {
		return func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			if strings.Contains(r.URL.Path, "/manifests/") && bytes.Contains(body, []byte("application/vnd.openenvvm")) {
				http.Error(w, `{"errors":[{"code":"MANIFEST_INVALID","message":"unknown media type"}]}`, http.StatusBadRequest)
				return
			}
			r.Body = io.NopCloser(bytes.NewReader(body))
			open.ServeHTTP(w, r)
		}
	})
	byDigest, err := Push(t.Context(), pkg, ref, quiet)
	check(t, err)
	wantPulled(t, byDigest, pkg)
}

func TestNoPartIsTooLargeAndNoFileHasTooMany(t *testing.T) {
	for size, want := range map[int64]int64{0: 2 << 20, 100 << 20: 4 << 20, 10 << 30: 512 << 20, maxFile: 512 << 20} {
		if got := partSize(size); got != want {
			t.Errorf("a file of %d has parts of %d, want %d", size, got, want)
		}
	}
}
