//go:build linux

package firecracker

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"time"
)

// The oldest versions that boot a guest, and that fork one.
var bootVersion, forkVersion = []int{1, 8}, []int{1, 13}

// CheckVersion reports a Firecracker that is too old for the guest's kernel.
func (f *Firecracker) CheckVersion() error {
	return f.require(bootVersion, "the guest's kernel finds its disks through ACPI")
}

// CheckForks returns the version, or reports one that is too old to fork.
func (f *Firecracker) CheckForks() (version string, err error) {
	if err := f.require(forkVersion, "it reads a clone's memory before that can be written, so it cannot fork"); err != nil {
		return "", err
	}
	found, _ := f.version()
	return fmt.Sprintf("%d.%d", found[0], found[1]), nil
}

func (f *Firecracker) require(least []int, reason string) error {
	version, err := f.version()
	if err == nil && slices.Compare(version, least) < 0 {
		return fmt.Errorf("%s is Firecracker %d.%d, which is too old: %s; install %d.%d or later", f.Path, version[0], version[1], reason, least[0], least[1])
	}
	return err
}

func readVersion(path string) ([]int, error) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	output, err := exec.CommandContext(ctx, path, "--version").Output()
	var major, minor int
	if err == nil {
		_, err = fmt.Sscanf(string(output), "Firecracker v%d.%d", &major, &minor)
	}
	if err != nil {
		return nil, fmt.Errorf("%s does not give a Firecracker version (%w); set %s to Firecracker's path", path, err, Variable)
	}
	return []int{major, minor}, nil
}

// CheckKVM reports why KVM cannot run a guest here.
func CheckKVM() error {
	device, err := os.OpenFile("/dev/kvm", os.O_RDWR, 0)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return errors.New("this machine has no /dev/kvm")
	case err != nil:
		return err
	}
	_ = device.Close()
	// Some clouds offer a /dev/kvm that opens, but runs only kernels built for it.
	if runtime.GOARCH == "amd64" && !cpuHasVirtualisation() {
		return errors.New("/dev/kvm cannot run a guest, as this CPU offers neither VT-x nor AMD-V")
	}
	return nil
}

func cpuHasVirtualisation() bool {
	file, err := os.Open("/proc/cpuinfo")
	if err != nil {
		return false
	}
	defer file.Close()
	for lines := bufio.NewScanner(file); lines.Scan(); {
		if fields := strings.Fields(lines.Text()); len(fields) > 0 && fields[0] == "flags" {
			return slices.Contains(fields, "vmx") || slices.Contains(fields, "svm")
		}
	}
	return false
}
