//go:build linux

package guest

import (
	"errors"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/openenvvm/openenvvm/internal/guest/agent"
	"github.com/openenvvm/openenvvm/internal/guest/reseed"
)

// randomness keeps a clone from drawing the same numbers as its siblings.
type randomness struct {
	device *os.File
	python *reseed.Pythons
}

func newRandomness(processes func() []int) (*randomness, error) {
	device, err := os.OpenFile("/dev/urandom", os.O_WRONLY, 0)
	if err != nil {
		return nil, err
	}
	python, err := reseed.New(processes)
	if err != nil {
		return nil, errors.Join(err, device.Close())
	}
	return &randomness{device: device, python: python}, nil
}

// seedKernel credits the host's entropy and makes the kernel use it at once.
// VMGenID does so too, but not on every VMM, and a moment after the guest resumes.
func (r *randomness) seedKernel(entropy []byte) error {
	pool := struct {
		bits, size int32
		data       [agent.EntropySize]byte
	}{bits: 8 * agent.EntropySize, size: agent.EntropySize}
	copy(pool.data[:], entropy)
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, r.device.Fd(), unix.RNDADDENTROPY, uintptr(unsafe.Pointer(&pool))); errno != 0 {
		return errno
	}
	return unix.IoctlSetInt(int(r.device.Fd()), unix.RNDRESEEDCRNG, 0)
}

func (r *randomness) prepare() (warning string) { return r.python.Prepare() }

func (r *randomness) refresh(scope agent.Scope, entropy []byte) (warning string, err error) {
	if err := r.seedKernel(entropy); err != nil {
		return "", err
	}
	return r.python.Reseed(scope)
}
