//go:build linux

package test

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
)

// fixture is a package that several tests share. It is converted when first needed.
type fixture struct {
	name    string
	convert func() error
	// given, if not empty, is where it is already.
	given string
}

var (
	// probe is the tiny guest; see the probe folder.
	probe = newFixture("probe", probeSource, "--memory", "192")
	// generators is a Python with every kind of random generator, and no server framework.
	generators = newFixture("generators", folder("testdata/generators"), "--memory", "256")
	// shellOnly has bash and its usual tools, and is small enough to build on in an emulated host.
	shellOnly = newFixture("shell", folder("testdata/shell"), "--memory", "256")

	echoEnv   = newFixture("echo_env", folder("../envs/echo_env"))
	boardEnv  = newFixture("tictactoe_env", folder("../envs/tictactoe_env"))
	codingEnv = newFixture("code_env", folder("../envs/code_env"))
)

func prepareFixtures() error {
	for _, f := range []*fixture{probe, generators, boardEnv} {
		if *only != "" && !slices.Contains(strings.Split(*only, ","), f.name) {
			continue
		}
		if err := f.convert(); err != nil {
			return err
		}
	}
	if slices.Contains(strings.Split(*only, ","), "tasks") {
		return convertTasks()
	}
	return nil
}

func newFixture(name string, source func() (string, error), flags ...string) *fixture {
	f := &fixture{name: name}
	f.convert = sync.OnceValue(func() error {
		dir, err := source()
		if err != nil {
			return err
		}
		if output, err := exec.Command(binary, convertArgs(dir, f.location(), append(flags, "--force")...)...).CombinedOutput(); err != nil {
			return fmt.Errorf("converting %s: %w\n%s", name, err, output)
		}
		return nil
	})
	return f
}

// location has characters that QEMU's options and shells treat specially.
func (f *fixture) location() string {
	return cmp.Or(f.given, filepath.Join(*workDir, "päckages, $all of them", f.name+".microvm"))
}

func (f *fixture) path(t testing.TB) string {
	t.Helper()
	if !*prepared {
		check(t, f.convert())
	}
	return f.location()
}

func folder(path string) func() (string, error) { return func() (string, error) { return path, nil } }

var probeSource = sync.OnceValues(func() (string, error) {
	dir := filepath.Join(*workDir, "probe")
	if *prepared {
		return dir, nil
	}
	if err := os.RemoveAll(dir); err != nil {
		return "", err
	}
	if err := os.CopyFS(dir, os.DirFS("testdata/probe")); err != nil {
		return "", err
	}
	return dir, goBuild(filepath.Join(dir, "probe"), "", []string{"CGO_ENABLED=0", "GOARCH=" + *arch}, "./probe")
})

// convertArgs adds the flags that this machine's Docker needs; see scripts/with-testbed.
func convertArgs(source, output string, flags ...string) []string {
	args := []string{"convert", source, "-o", output}
	if image := os.Getenv("OPENENVVM_TEST_BASE_IMAGE"); image != "" {
		args = append(args, "--base-image", image)
	}
	if network := os.Getenv("OPENENVVM_TEST_BUILD_NETWORK"); network != "" {
		args = append(args, "--build-network", network)
	}
	if *arch != runtime.GOARCH {
		args = append(args, "--platform", "linux/"+*arch)
	}
	if *kernel != "" {
		args = append(args, "--kernel", *kernel)
	}
	return append(args, flags...)
}

// writeTree makes a folder of files.
func writeTree(t *testing.T, files map[string]string) string {
	t.Helper()
	dir := t.TempDir()
	for name, text := range files {
		path := filepath.Join(dir, name)
		check(t, os.MkdirAll(filepath.Dir(path), 0o755))
		check(t, os.WriteFile(path, []byte(text), 0o644))
	}
	return dir
}
