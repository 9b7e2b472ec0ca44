//go:build linux

package guest

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/openenvvm/openenvvm/internal/guest/agent"
)

// The host attaches the disks in this order.
const (
	rootDevice    = "/dev/vda"
	scratchDevice = "/dev/vdb"
)

// mountRoot moves from the initramfs to the image: the shared root disk, under
// an overlay that keeps this VM's changes on its own scratch disk.
func mountRoot() error {
	if err := mount("devtmpfs", "/dev", "devtmpfs", 0, ""); err != nil {
		return err
	}
	moduleErr := loadModules()
	if _, err := os.Stat(scratchDevice); err != nil {
		return errors.Join(errors.New("the kernel found no disks; it needs ACPI, virtio_mmio and virtio_blk, built in or in modules.tar"), moduleErr)
	}
	// A package of format 1.0 has a journal, which could not be replayed on a read-only disk.
	if err := mount(rootDevice, "/image", "ext4", unix.MS_RDONLY, "norecovery"); err != nil {
		return err
	}
	// The scratch disk starts as zeros, so its inode tables need no clearing.
	if err := mount(scratchDevice, "/scratch", "ext4", 0, "noinit_itable,nobarrier"); err != nil {
		return err
	}
	if err := errors.Join(makeUpper("/scratch/upper", "/image"), os.Mkdir("/scratch/work", 0o700)); err != nil {
		return err
	}
	// With xino a file has its folder's device, and the number of its layer in the top bits of its inode
	// number. An empty second layer keeps that out of the sign bit.
	if err := mount("empty", "/empty", "tmpfs", unix.MS_RDONLY, ""); err != nil {
		return err
	}
	if err := mount("overlay", "/root", "overlay", 0, "lowerdir=/image:/empty,upperdir=/scratch/upper,workdir=/scratch/work,xino=on"); err != nil {
		return errors.Join(err, moduleErr)
	}
	_ = os.Remove("/root/lost+found") // ext4's, not the image's

	// The initramfs is memory that the guest cannot otherwise have back.
	_, _ = os.RemoveAll(agent.ModulesDir), os.Remove(agent.SpecFile)
	if err := os.Chdir("/root"); err != nil {
		return err
	}
	if err := unix.Mount(".", "/", "", unix.MS_MOVE, ""); err != nil {
		return err
	}
	return errors.Join(unix.Chroot("."), os.Chdir("/"))
}

// makeUpper makes the folder whose owner and mode the overlay's root will show.
func makeUpper(upper, lower string) error {
	var stat syscall.Stat_t
	if err := errors.Join(syscall.Stat(lower, &stat), os.Mkdir(upper, 0o755)); err != nil {
		return err
	}
	return errors.Join(os.Chown(upper, int(stat.Uid), int(stat.Gid)), syscall.Chmod(upper, stat.Mode&0o7777))
}

// loadModules loads every module in the order of their names. One that fails
// matters only if the kernel then lacks something.
func loadModules() error {
	paths, _ := filepath.Glob(agent.ModulesDir + "/*")
	var failures error
	for _, path := range paths {
		module, err := os.ReadFile(path)
		if err == nil {
			err = unix.InitModule(module, "")
		}
		if err != nil {
			failures = errors.Join(failures, fmt.Errorf("loading %s: %w", filepath.Base(path), err))
		}
	}
	return failures
}

// pathOf returns a path to an open file, which may have no other.
func pathOf(file *os.File) string { return fmt.Sprint("/proc/self/fd/", file.Fd()) }

// mount makes the mount point too, whatever the image has in its place.
func mount(source, target, kind string, flags uintptr, options string) error {
	if info, err := os.Stat(target); err != nil || !info.IsDir() {
		_ = os.Remove(target)
		if err := os.MkdirAll(target, 0o755); err != nil {
			return err
		}
	}
	if err := unix.Mount(source, target, kind, flags, options); err != nil {
		return fmt.Errorf("mounting %s (%s) on %s: %w", source, kind, target, err)
	}
	return nil
}
