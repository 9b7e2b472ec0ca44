//go:build linux

// Package test drives the built binary, with real VMs and a real Docker engine.
// Run it with "make test", which provides what it needs.
package test

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"syscall"
	"testing"
)

var (
	workDir  = flag.String("dir", "", "keep the binary and the packages in this folder, instead of a temporary one")
	prepare  = flag.Bool("prepare", false, "only make the binary and the packages, for a machine without Go or Docker")
	only     = flag.String("only", os.Getenv("OPENENVVM_TEST_ONLY"), "with -prepare, make only the packages of these names, with commas between them")
	kernel   = flag.String("kernel", os.Getenv("OPENENVVM_TEST_KERNEL"), "the absolute path of a kernel for the packages, instead of the default")
	arch     = flag.String("arch", runtime.GOARCH, "with -prepare, make the probe's package for this CPU")
	prepared = flag.Bool("prepared", false, "use what -prepare or -outside made, and skip the tests that need a base image or Go")
	outside  = flag.Bool("outside", false, "run each test only until it needs a VMM, and leave the rest to a run with -prepared")
	given    = flag.String("binary", "", "the absolute path of an openenvvm to test, instead of building one")
	race     = flag.Bool("race-binary", false, "build the binary with the race detector")
	vmm      = flag.String("vmm", "auto", "the VMM to test")
	quick    = flag.Bool("quick", os.Getenv("OPENENVVM_TEST_QUICK") != "", "skip the slowest tests, as CI does")
	slowdown = flag.Int("slowdown", 1, "multiply every time limit, for a machine that is itself emulated")
)

// binary is the openenvvm under test.
var binary string

func TestMain(m *testing.M) {
	flag.Parse()
	if err := runSuite(m); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func runSuite(m *testing.M) (err error) {
	if testing.Short() {
		fmt.Println("skipped: -short leaves out the tests that need Docker and VMs")
		return nil
	}
	if os.Geteuid() != 0 {
		return fmt.Errorf("these tests start VMs, which needs root; run \"make test\"")
	}
	if *workDir == "" {
		if *workDir, err = os.MkdirTemp("", "openenvvm-test-"); err != nil {
			return err
		}
		defer os.RemoveAll(*workDir)
	}
	// Some tests run the binary as another user.
	if err := errors.Join(os.MkdirAll(*workDir, 0o755), os.Chmod(*workDir, 0o755)); err != nil {
		return err
	}
	binary = filepath.Join(*workDir, "openenvvm")
	if os.Getenv(cacheVariable) == "" {
		_ = os.Setenv(cacheVariable, filepath.Join(*workDir, "cache"))
	}
	if *given != "" && !*prepared {
		if err := exec.Command("cp", *given, binary).Run(); err != nil {
			return fmt.Errorf("copying %s: %w", *given, err)
		}
	} else if !*prepared {
		// A plain build links libc dynamically, which is the harder case for a guest's init.
		if err := goBuild(binary, "", nil, fmt.Sprint("-race=", *race), "../cmd/openenvvm"); err != nil {
			return err
		}
	}
	if *prepare {
		return prepareFixtures()
	}
	if m.Run() != 0 {
		return fmt.Errorf("some tests failed")
	}
	return nil
}

// goBuild builds as whoever called sudo, whose Go cache must get no files of root's.
func goBuild(output, from string, env []string, args ...string) error {
	dir, err := os.MkdirTemp(*workDir, "build-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	build := exec.Command("go", append([]string{"build", "-buildvcs=false", "-o", filepath.Join(dir, "program")}, args...)...)
	build.Dir, build.Env = from, append(os.Environ(), env...)
	if uid, err := strconv.Atoi(os.Getenv("SUDO_UID")); err == nil {
		gid, _ := strconv.Atoi(os.Getenv("SUDO_GID"))
		build.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}}
		if err := os.Chown(dir, uid, gid); err != nil {
			return err
		}
	}
	if text, err := build.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", build, err, text)
	}
	return os.Rename(filepath.Join(dir, "program"), output)
}
