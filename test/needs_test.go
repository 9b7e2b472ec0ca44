//go:build linux

package test

import (
	"os"
	"path/filepath"
	"testing"
)

// Without KVM, "make test-kvm" runs each test twice: with -outside where there is Docker,
// and then with -prepared in an emulated host, where there is KVM.

func needDocker(t *testing.T) {
	t.Helper()
	if *prepared {
		t.Skip("needs Docker, which the emulated KVM host does not have")
	}
}

// needVMM must come after the test has asked for its packages.
func needVMM(t testing.TB) {
	t.Helper()
	if *outside {
		t.Skip("deferred to the emulated KVM host") // test/tally looks for these words
	}
}

func needDockerBesideVMM(t *testing.T) {
	t.Helper()
	if *outside || *prepared {
		t.Skip("needs Docker beside the VMM, which the emulated KVM host does not have")
	}
}

func needFirecracker(t testing.TB) {
	t.Helper()
	if *vmm != "firecracker" {
		t.Skip(`this is about Firecracker, which "make test-kvm" runs`)
	}
}

// needTime marks the slowest tests, which would take CI past half an hour.
func needTime(t *testing.T) {
	t.Helper()
	if *quick {
		t.Skip(`this is slow, so "make test-all" runs it`)
	}
}

// madeOutside returns a folder of the test's own, which fill fills where there are Docker, Git and Go.
func madeOutside(t testing.TB, fill func(dir string)) string {
	dir := filepath.Join(*workDir, "made", t.Name())
	if !*prepared {
		check(t, os.RemoveAll(dir))
		check(t, os.MkdirAll(dir, 0o755))
		fill(dir)
	}
	return dir
}
