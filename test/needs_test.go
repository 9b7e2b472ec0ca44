//go:build linux

package test

import (
	"crypto/rand"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// Without KVM, "make test-kvm" runs each test twice: with -outside, which converts its packages, and then with
// -prepared in an emulated host, where there is KVM. That has no Go and no network, and its Docker has no images.

// needDocker marks a test that builds on a base image, and needs no VMM.
func needDocker(t *testing.T) {
	t.Helper()
	if *prepared {
		t.Skip("needs Docker's base image or Go, so it runs outside the emulated host")
	}
}

// needVMM must come after the test has asked for its packages.
func needVMM(t testing.TB) {
	t.Helper()
	if *outside {
		t.Skip("deferred to the emulated KVM host") // test/tally looks for these words
	}
}

// needImage is needVMM for a test that also needs the image of a package in the engine, whose id it returns.
func needImage(t *testing.T, pkg string) string {
	t.Helper()
	if *outside || *prepared {
		archive := madeOutside(t, func(dir string) { saveImage(t, pkg, dir+"/image.tar") }) + "/image.tar"
		needVMM(t)
		if output, err := exec.Command("docker", "load", "-i", archive).CombinedOutput(); err != nil {
			t.Fatalf("docker load: %v: %s", err, output)
		}
	}
	return imageOf(t, pkg)
}

// needEngine is needVMM for a test that also converts an image that is FROM scratch.
func needEngine(t *testing.T) {
	t.Helper()
	needImage(t, probe.path(t)) // which fetches the kernel, and waits for an emulated host's engine to start
}

// tagged names an image until the test ends.
func tagged(t *testing.T, image string) string {
	tag := "openenvvm-test/" + strings.ToLower(rand.Text())
	check(t, exec.Command("docker", "tag", image, tag).Run())
	t.Cleanup(func() { _ = exec.Command("docker", "rmi", "--no-prune", tag).Run() })
	return tag + ":latest"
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

// madeOutside returns a folder of the test's own, which fill fills where there are base images, Git and Go.
func madeOutside(t testing.TB, fill func(dir string)) string {
	dir := filepath.Join(*workDir, "made", t.Name())
	if !*prepared {
		check(t, os.RemoveAll(dir))
		check(t, os.MkdirAll(dir, 0o755))
		fill(dir)
	}
	return dir
}
