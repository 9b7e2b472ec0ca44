//go:build linux

package test

import (
	"context"
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/crane"
	"github.com/google/go-containerregistry/pkg/registry"

	"github.com/openenvvm/openenvvm/internal/network/relay"
)

// privateRegistry serves, on loopback and behind wrap, a registry that wants a password. It returns a DOCKER_CONFIG that has it.
func privateRegistry(t *testing.T, wrap func(http.Handler) http.Handler) (host, dockerConfig string) {
	open := wrap(registry.New(registry.Logger(log.New(io.Discard, "", 0))))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if user, password, _ := r.BasicAuth(); user != "me" || password != "secret" {
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		open.ServeHTTP(w, r)
	}))
	t.Cleanup(server.Close)
	host, login := server.Listener.Addr().String(), base64.StdEncoding.EncodeToString([]byte("me:secret"))
	return host, writeTree(t, map[string]string{"config.json": fmt.Sprintf(`{"auths": {%q: {"auth": %q}}}`, host, login)})
}

// privateImage puts an image in such a registry, whose /marker no engine has seen.
func privateImage(t *testing.T) (ref, marker, dockerConfig string) {
	host, dockerConfig := privateRegistry(t, func(open http.Handler) http.Handler { return open })
	ref, marker = host+"/base:1", rand.Text()

	check(t, crane.Push(markedImage(t, runtime.GOARCH, marker), ref, crane.WithAuth(&authn.Basic{Username: "me", Password: "secret"})))
	return ref, marker, dockerConfig
}

func TestConvertPullsWithTheUsersCredentials(t *testing.T) {
	t.Parallel()
	needDocker(t)
	ref, marker, dockerConfig := privateImage(t)
	dir := writeTree(t, map[string]string{"Dockerfile": "FROM unreachable.invalid/base:7\n"})
	pkg := filepath.Join(t.TempDir(), "out.microvm")
	args := convertArgs(dir, pkg, "--base-image", "unreachable.invalid/base="+ref)
	host := "DOCKER_HOST=" + dockerHost(t)

	openenvvm(t, args...).withEnv(host, "DOCKER_CONFIG="+t.TempDir()).fails(ref, "logged in to its registry")
	openenvvm(t, args...).withEnv(host, "DOCKER_CONFIG="+dockerConfig).succeeds()
	if got := debugfs(t, pkg, "cat /marker"); got != marker {
		t.Errorf("the root disk has %q, want %q", got, marker)
	}
}

func dockerHost(t *testing.T) string {
	host, err := exec.Command("docker", "context", "inspect", "--format", "{{.Endpoints.docker.Host}}").Output()
	check(t, err)
	return strings.TrimSpace(string(host))
}

// relayDocker makes the engine answer at another socket too.
func relayDocker(t *testing.T, path string) {
	network, address, _ := strings.Cut(dockerHost(t), "://")
	listener, err := net.Listen("unix", path)
	check(t, err)
	go relay.Forward(t.Context(), listener, func(context.Context) (net.Conn, error) { return net.Dial(network, address) })
}
