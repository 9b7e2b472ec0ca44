//go:build linux

package firecracker

import (
	"errors"
	"io/fs"
	"os"
	"runtime"

	"github.com/openenvvm/openenvvm/internal/host/identity"
)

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
	if runtime.GOARCH == "amd64" && !identity.HasCPUFlag("vmx", "svm") {
		return errors.New("/dev/kvm cannot run a guest, as this CPU offers neither VT-x nor AMD-V")
	}
	return nil
}
