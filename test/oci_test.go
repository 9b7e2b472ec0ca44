//go:build linux

package test

import (
	"bytes"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
)

// flaky stands before a registry, and spoils as many transfers of large blobs as it is told to.
type flaky struct {
	registry           http.Handler
	cuts, alterations  atomic.Int64
	uploaded, received atomic.Int64
}

func (f *flaky) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	const large = 100 << 10
	body, _ := io.ReadAll(r.Body)
	if len(body) > large && f.cuts.Add(-1) >= 0 {
		http.Error(w, "try later", http.StatusServiceUnavailable)
		return
	}
	f.uploaded.Add(int64(len(body)))
	answer := httptest.NewRecorder()
	r.Body = io.NopCloser(bytes.NewReader(body))
	f.registry.ServeHTTP(answer, r)
	maps.Copy(w.Header(), answer.Header())
	w.WriteHeader(answer.Code)
	blob := answer.Body.Bytes()
	if len(blob) > large && f.cuts.Add(-1) >= 0 {
		blob = blob[:large]
	} else if len(blob) > large && f.alterations.Add(-1) >= 0 {
		copy(blob[large:], "altered")
	}
	f.received.Add(int64(len(blob)))
	_, _ = w.Write(blob)
}

func wantSamePackage(t *testing.T, a, b string) {
	t.Helper()
	if differences, err := exec.Command("diff", "-rq", a, b).CombinedOutput(); err != nil {
		t.Errorf("the packages differ: %s", differences)
	}
}

func TestPackagesGoThroughARegistry(t *testing.T) {
	t.Parallel()
	needEngine(t)
	f := &flaky{}
	host, dockerConfig := privateRegistry(t, func(registry http.Handler) http.Handler { f.registry = registry; return f })
	o, pkg, ref, dir := newOperator(t), probe.path(t), host+"/envs/probe:1", t.TempDir()
	command := func(args ...string) *process { return o.command(args...).withEnv("DOCKER_CONFIG=" + dockerConfig) }

	o.command("push", pkg, ref).withEnv("DOCKER_CONFIG=" + t.TempDir()).fails("docker login")
	f.cuts.Store(1)
	pushed := command("push", pkg, ref).succeeds()
	byDigest := pushed.await(`(?m)^` + host + `/envs/probe@sha256:\w{64}$`)[0]
	kernel, err := os.Stat(pkg + "/vmlinux")
	check(t, err)
	wantPhrases(t, pushed.output(), "Pushing rootfs.ext4")
	if f.uploaded.Swap(0) > kernel.Size() {
		t.Error("the blobs were not compressed")
	}

	f.cuts.Store(0)
	f.alterations.Store(1000)
	command("pull", ref, "-o", dir+"/out").fails("pulling")
	command("pull", host+"/envs/probe:2", "-o", dir+"/out").fails("push it first")
	if left := names(t, dir); len(left) > 0 {
		t.Errorf("broken pulls left %v", left)
	}
	f.alterations.Store(1)
	f.cuts.Store(2)
	command("pull", ref, "-o", dir+"/out").succeeds()
	wantSamePackage(t, pkg, dir+"/out")
	if pulled, _ := os.Stat(dir + "/out/vmlinux"); pulled.Sys().(*syscall.Stat_t).Blocks*512 >= pulled.Size() {
		t.Error("the pulled files are not sparse")
	}

	// Another package with the same kernel moves only its own small disk.
	other, _ := converted(t, scratchEnv(t), nil)
	f.received.Store(0)
	command("push", other, host+"/envs/probe:other").succeeds()
	command("pull", host+"/envs/probe:other", "-o", filepath.Join(dir, "other")).succeeds()
	if moved := f.uploaded.Load() + f.received.Load(); moved > 100<<10 {
		t.Errorf("%d bytes were moved for a kernel that both ends had", moved)
	}

	wantPhrases(t, command("inspect", "oci:"+ref).succeeds().output(), `"env_name": "probe"`)
	f.received.Store(0)
	run := vmCommand(t, "run", "oci:"+byDigest).withOwnCache(o.cache).withEnv("DOCKER_CONFIG=" + t.TempDir()).start()
	if connect(t, run.url()+"/ws").reset().Resets != 1 || f.received.Load() != 0 {
		t.Error("a cached digest did not run without the registry")
	}
	command("validate", "oci:"+ref, "--cold").start().await(`pass +episode`)

	image, _, imageConfig := privateImage(t)
	o.command("pull", image, "-o", dir+"/image").withEnv("DOCKER_CONFIG="+imageConfig).fails("not a package", "put registry: before its name", "convert --help")
	if strings.Contains(pushed.output(), "secret") {
		t.Error("the password was shown")
	}
}
