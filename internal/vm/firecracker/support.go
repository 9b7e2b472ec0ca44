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

// Firecracker 1.8 brought ACPI, which is how current kernels find their disks.
const minMajor, minMinor = 1, 8

// CheckVersion reports a Firecracker that is too old for the guest's kernel.
func (f *Firecracker) CheckVersion(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	output, err := exec.CommandContext(ctx, f.Path, "--version").Output()
	var major, minor int
	if err == nil {
		_, err = fmt.Sscanf(string(output), "Firecracker v%d.%d", &major, &minor)
	}
	if err != nil {
		return fmt.Errorf("%s does not give a Firecracker version (%w); set %s to Firecracker's path", f.Path, err, Variable)
	}
	if slices.Compare([]int{major, minor}, []int{minMajor, minMinor}) < 0 {
		return fmt.Errorf("%s is Firecracker %d.%d, which is too old: the guest's kernel finds its disks through ACPI; install %d.%d or later",
			f.Path, major, minor, minMajor, minMinor)
	}
	return nil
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
