//go:build linux

package test

import (
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func freePort(t *testing.T) string {
	listener, err := net.Listen("tcp4", "127.0.0.1:0")
	check(t, err)
	defer listener.Close()
	return fmt.Sprint(listener.Addr().(*net.TCPAddr).Port)
}

func isSameFile(t *testing.T, a, b string) bool {
	first, err := os.Stat(a)
	check(t, err)
	second, err := os.Stat(b)
	check(t, err)
	return os.SameFile(first, second)
}

func TestASetConvertsWhatChangedAndSharesTheRest(t *testing.T) {
	t.Parallel()
	needDocker(t)
	source, out := t.TempDir(), filepath.Join(t.TempDir(), "packages")
	write := func(name, last string) {
		check(t, os.CopyFS(filepath.Join(source, name), os.DirFS(writeTree(t, map[string]string{
			"task.toml": smallTask, "environment/base": "shared", "environment/own": name,
			"environment/Dockerfile": "FROM scratch\nCOPY base /\nCOPY " + last + " /\n",
		}))))
	}
	convert := func() *process { return openenvvm(t, convertArgs(source, out)...) }
	file := func(name, file string) string { return filepath.Join(out, name+".microvm", file) }
	write("a", "own")
	write("b", "own")
	write("bad", "missing")
	p := convert()
	p.fails("these tasks failed", "bad")
	wantPhrases(t, p.output(), "Converted 2 tasks", "bad: building")
	wantPhrases(t, read(t, file("a", "metadata.json")), `"version": "3"`, `"no_server": true`)

	check(t, os.RemoveAll(source+"/bad"))
	wantPhrases(t, convert().withEnv(noEngine).succeeds().output(), "Converted 0 tasks", "2 had not changed")
	write("c", "own")
	check(t, os.WriteFile(source+"/b/environment/own", []byte("changed"), 0o644))
	wantPhrases(t, convert().succeeds().output(), "Converted 2 tasks", "1 had not changed")
	if got := strings.Join(names(t, out), " "); got != "a.microvm b.microvm c.microvm" {
		t.Errorf("the folder holds %s", got)
	}

	host, dockerConfig := privateRegistry(t, func(next http.Handler) http.Handler { return next })
	pulled := t.TempDir()
	for _, name := range []string{"b", "c"} {
		for _, args := range [][]string{{"push", file(name, ""), host + "/tasks:" + name}, {"pull", host + "/tasks:" + name, "-o", pulled + "/" + name}} {
			openenvvm(t, args...).withEnv("DOCKER_CONFIG=" + dockerConfig).succeeds()
		}
		wantSamePackage(t, file(name, ""), pulled+"/"+name)
	}
	for name, shared := range map[string]bool{"layer0.ext4": true, "vmlinux": true, "layer1.ext4": false} {
		for _, pair := range [][2]string{{file("a", name), file("b", name)}, {file("a", name), file("c", name)}, {pulled + "/b/" + name, pulled + "/c/" + name}} {
			if isSameFile(t, pair[0], pair[1]) != shared {
				t.Errorf("%v: want shared %v", pair, shared)
			}
		}
	}

	single, _ := converted(t, source+"/a", nil)
	wantPhrases(t, read(t, single, "metadata.json"), `"version": "2"`, `"no_server": true`, `"env_name": "a"`, `"memory_mb": 256`)
	wantFile(t, single, "/own", "a")
}
