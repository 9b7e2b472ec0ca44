//go:build linux

package test

import (
	"crypto/sha256"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/cgi"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
)

const copyAll = "FROM scratch\nCOPY . /\nCMD [\"/app\"]\n"

// converted returns a new package and what convert printed.
func converted(t *testing.T, source string, env []string, flags ...string) (pkg, output string) {
	t.Helper()
	pkg = filepath.Join(t.TempDir(), "out.microvm")
	return pkg, openenvvm(t, convertArgs(source, pkg, flags...)...).withEnv(env...).succeeds().output()
}

func refused(t *testing.T, source string, env []string, phrases ...string) *process {
	t.Helper()
	p := openenvvm(t, convertArgs(source, filepath.Join(t.TempDir(), "out.microvm"))...).withEnv(env...)
	p.fails(phrases...)
	return p
}

func wantFile(t *testing.T, pkg, path, want string) {
	t.Helper()
	if got := debugfs(t, pkg, `cat "`+path+`"`); got != want {
		t.Errorf("%s has %q, want %q", path, got, want)
	}
}

// serveHub has the Hub's routes for one private Space, whose large file is in another server.
func serveHub(t *testing.T, files map[string]string, large string) string {
	store := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "" {
			t.Error("the token was sent to the store")
		}
		_, _ = io.WriteString(w, files[large])
	}))
	t.Cleanup(store.Close)
	mux := http.NewServeMux()
	mux.HandleFunc("GET /api/spaces/org/game/revision/{revision}", func(w http.ResponseWriter, r *http.Request) {
		if r.PathValue("revision") != "refs/pr/1" {
			w.Header().Set("X-Error-Code", "RevisionNotFound")
			w.WriteHeader(http.StatusNotFound)
		}
		_, _ = io.WriteString(w, `{"sha": "c0ffee"}`)
	})
	mux.HandleFunc("GET /api/spaces/org/game/tree/c0ffee", func(w http.ResponseWriter, r *http.Request) {
		page := []any{map[string]any{"type": "file", "path": large, "size": len(files[large]), "lfs": map[string]any{"oid": fmt.Sprintf("%x", sha256.Sum256([]byte(files[large])))}}}
		if r.FormValue("cursor") == "" {
			w.Header().Set("Link", fmt.Sprintf(`<http://%s%s&cursor=2>; rel="next"`, r.Host, r.URL))
			page = []any{map[string]any{"type": "directory", "path": "data"}}
			for path, text := range files {
				if path != large {
					page = append(page, map[string]any{"type": "file", "path": path, "size": len(text)})
				}
			}
		}
		_ = json.NewEncoder(w).Encode(page)
	})
	mux.HandleFunc("GET /spaces/org/game/resolve/c0ffee/{path...}", func(w http.ResponseWriter, r *http.Request) {
		if path := r.PathValue("path"); path == large {
			http.Redirect(w, r, store.URL, http.StatusFound)
		} else {
			_, _ = io.WriteString(w, files[path])
		}
	})
	hub := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "Bearer hf_secret" {
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		mux.ServeHTTP(w, r)
	}))
	t.Cleanup(hub.Close)
	return "HF_ENDPOINT=" + hub.URL
}

func TestConvertFetchesASpace(t *testing.T) {
	t.Parallel()
	const large = "data/wé #1?.bin"
	env := []string{serveHub(t, map[string]string{"Dockerfile": copyAll, "app": "#!/bin/sh\n", large: "the weights"}, large), "HF_TOKEN=hf_secret"}
	pkg, _ := converted(t, "hf:org/game@refs/pr/1", env)
	wantFile(t, pkg, large, "the weights")
	wantPhrases(t, debugfs(t, pkg, "stat /app")+read(t, pkg, "metadata.json"), "Mode:  0755", `"env_name": "game"`)

	refused(t, "hf:org/game@other", env, "no such revision")
	refused(t, "hf:org/game", append(env, "HF_TOKEN=wrong"), "401", "HF_TOKEN")
	refused(t, "hf:game", env, "hf:ORG/SPACE")
	escaping := serveHub(t, map[string]string{"../../escaped": "x"}, "large")
	refused(t, "hf:org/game@refs/pr/1", append(env, escaping), "leads out")
}

func TestConvertClonesARepository(t *testing.T) {
	t.Parallel()
	repo := writeTree(t, map[string]string{"envs/game/server/Dockerfile": "FROM scratch\nCOPY envs/game/app src/shared /\n", "envs/game/app": "tagged", "src/shared": "s"})
	git := func(args ...string) string {
		output, err := exec.Command("git", append([]string{"-C", repo, "-c", "user.name=test", "-c", "user.email=test@example.com"}, args...)...).Output()
		check(t, err)
		return strings.TrimSpace(string(output))
	}
	git("init")
	git("add", ".")
	git("commit", "-m", "first")
	git("tag", "v1")
	short := git("rev-parse", "--short", "HEAD")
	check(t, os.WriteFile(repo+"/envs/game/app", []byte("newest"), 0o644))
	git("commit", "-am", "second")
	server := httptest.NewServer(&cgi.Handler{Path: git("--exec-path") + "/git-http-backend", Env: []string{"GIT_PROJECT_ROOT=" + repo, "GIT_HTTP_EXPORT_ALL=1"}})
	defer server.Close()
	url := strings.Replace(server.URL, "//", "//me:s3cret@", 1) + "/.git"

	for ref, want := range map[string]string{"": "newest", "v1": "tagged", short: "tagged"} {
		pkg, output := converted(t, url+"#"+ref+":envs/game", nil)
		wantFile(t, pkg, "/app", want)
		wantPhrases(t, output, "Building envs/game/server/Dockerfile, with . as its context")
	}
	refused(t, url+"#v1:envs/none", nil, "no folder envs/none")
	if p := refused(t, url+"#v2", nil, `no branch, tag or commit "v2"`); strings.Contains(p.output(), "s3cret") {
		t.Error("the password was shown")
	}
}

func TestConvertTakesAnImage(t *testing.T) {
	t.Parallel()
	needDocker(t)
	ref, marker, dockerConfig := privateImage(t)
	anonymous := []string{"DOCKER_HOST=" + dockerHost(t), "DOCKER_CONFIG=" + t.TempDir()}
	refused(t, "docker:"+ref, anonymous, "could not pull", "docker login")
	pulled, _ := converted(t, "docker:"+ref, append(anonymous, "DOCKER_CONFIG="+dockerConfig))
	wantFile(t, pulled, "/marker", marker)
	local, _ := converted(t, "docker:"+ref, anonymous)
	wantFile(t, local, "/marker", marker)
}

func needAMD64(t *testing.T) {
	t.Helper()
	if runtime.GOARCH != "amd64" {
		t.Skip("its stand-in for a foreign kernel is one for arm64")
	}
}

// arm64Kernel passes for one. The real one would have to be downloaded; "make test-arm64" does that.
func arm64Kernel(t *testing.T) string {
	return writeTree(t, map[string]string{"Image": strings.Repeat("\x00", 0x38) + "ARM\x64"}) + "/Image"
}

func TestConvertForAnotherCPU(t *testing.T) {
	t.Parallel()
	needAMD64(t)
	needEngine(t)
	pkg, _ := converted(t, scratchEnv(t), nil, "--platform", "linux/arm64", "--kernel", arm64Kernel(t))
	vmCommand(t, "run", pkg).fails("is for arm64 CPUs", "--platform linux/amd64")
}

func TestConvertTakesDefaultsFromAnUntidyManifest(t *testing.T) {
	t.Parallel()
	dir := writeTree(t, map[string]string{
		"nested/dockerfile": "\ufeff" + strings.ReplaceAll(copyAll, "\n", "\r\n"),
		"nested/OpenEnv.YAML": "\ufeffName: untidy\r\nvalidation:\r\n  resources: {cpu: 0.5, memory_mb: '768', disk_mb: 1, gpus: 1}\r\n" +
			"  network: {mode: Allowlist, allowed_hosts: [example.com, 'not a host', public]}\r\n",
	})
	pkg, output := converted(t, dir, nil, "--vcpus", "2")
	wantPhrases(t, output, "microVMs have none", "disk_mb is 1", `"not a host"`)
	wantPhrases(t, read(t, pkg, "metadata.json"), `"env_name": "untidy"`, `"memory_mb": 768`, `"vcpu_count": 2`, `"disk_mb": 16`, `"egress": "example.com"`)
}

func TestBuildStepsGetSecretsCertificatesAndNoLock(t *testing.T) {
	t.Parallel()
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "trusted ") }))
	defer server.Close()
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	files := writeTree(t, map[string]string{"ca.pem": string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})), "key": "filed "})
	dir := writeTree(t, map[string]string{
		"pyproject.toml": "[project]\nname = 'x'\nversion = '1'\n", "uv.lock": "stale",
		"Dockerfile": "FROM python:3.11-slim-bookworm AS builder\nCOPY pyproject.toml uv.lock ./\n" +
			fmt.Sprintf("RUN python -c 'import urllib.request as r; print(r.urlopen(\"%s\").read().decode(), end=\"\")' >/out\n", server.URL) +
			"RUN --mount=type=secret,id=a --mount=type=secret,id=B cat /run/secrets/a /run/secrets/B >>/out; echo \"$NO_PROXY\" >>/out\n" +
			"RUN (command -v uv || pip install uv) && uv sync \\\n  --frozen --offline && ! grep stale uv.lock\nFROM scratch\nCOPY --from=builder /out /\n",
	})
	env := []string{"B=inherited ", "NO_PROXY=passed.example"}
	flags := []string{"--build-network", "host", "--secret", "id=a,src=" + files + "/key", "--secret", "id=B"}
	needDocker(t)
	openenvvm(t, convertArgs(dir, files+"/out", flags...)...).withEnv(env...).fails("--ca-cert")
	flags = append(flags, "--ca-cert", files+"/ca.pem")
	openenvvm(t, convertArgs(dir, files+"/out", flags...)...).withEnv(env...).fails("--ignore-lock")
	pkg, _ := converted(t, dir, env, append(flags, "--ignore-lock")...)
	wantFile(t, pkg, "/out", "trusted filed inherited passed.example\n")
}

func TestGeneratedDockerfileServesWorkersAfterARestore(t *testing.T) {
	t.Parallel()
	made := madeOutside(t, func(dir string) {
		refused(t, writeTree(t, map[string]string{"requirements.txt": "./no-such-dependency\n", "app.py": "app = 1\n"}), nil, "generated Dockerfile", "no-such-dependency")
		wantPhrases(t, openenvvm(t, convertArgs("testdata/workers", dir+"/out.microvm")...).succeeds().output(), "a generated Dockerfile")
	})
	flags := []string{"--egress", "none", "-e", "WEB_CONCURRENCY=2"}
	if *slowdown > 1 {
		// openenvvm sets this only where it knows of the emulation.
		flags = append(flags, "-e", "UVICORN_TIMEOUT_WORKER_HEALTHCHECK=1200")
	}
	p := vmCommand(t, "run", made+"/out.microvm", flags...).start()
	got := get[struct {
		Ready, Squares []int
		Terminal       string
	}](t, p.url()+"/work")
	if len(got.Ready) != 2 || !slices.Equal(got.Squares, []int{1, 4, 9}) || got.Terminal != "a terminal\r\n" || strings.Contains(p.output(), "died") {
		t.Errorf("the restored server said %+v", got)
	}
}
