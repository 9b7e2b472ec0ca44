//go:build linux

package guest

import (
	"errors"
	"fmt"
	"math/bits"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/openenvvm/openenvvm/internal/guest/agent"
	"github.com/openenvvm/openenvvm/internal/guest/proc"
)

// The host attaches the disks in this order. The volumes follow, and then any further layers.
const (
	rootDevice    = "/dev/vda"
	scratchDevice = "/dev/vdb"
)

func laterDevice(index int) string { return fmt.Sprintf("vd%c", 'c'+index) }

func mountScratch() error {
	if err := errors.Join(mount("devtmpfs", "/dev", "devtmpfs", 0, ""), mount("proc", "/proc", "proc", safe, "")); err != nil {
		return err
	}
	moduleErr := loadModules()
	// The initramfs is memory that the guest cannot otherwise have back.
	_, _ = os.RemoveAll(agent.ModulesDir), os.Remove(agent.SpecFile)
	if _, err := os.Stat(scratchDevice); err != nil {
		return errors.Join(errors.New("the kernel found no disks; it needs ACPI, virtio_mmio and virtio_blk, built in or in modules.tar"), moduleErr)
	}
	if !strings.Contains(string(proc.Read("/proc/filesystems")), "\toverlay\n") {
		return errors.Join(errors.New("the kernel has no overlayfs; it needs that built in or in modules.tar"), moduleErr)
	}
	// The scratch disk starts as zeros, so its inode tables need no clearing.
	return mount(scratchDevice, "/scratch", "ext4", 0, "noinit_itable,nobarrier")
}

// layerDirs returns where the image's layers are mounted in the initramfs, from the top down.
func layerDirs(spec agent.Spec) (dirs []string) {
	for i := spec.UpperLayers; i >= 0; i-- {
		dirs = append(dirs, fmt.Sprint("/layer", i))
	}
	return dirs
}

// emptyDirs returns empty file systems to go below an image's layers. With xino a file has its folder's
// device, and its layer's number in the top bits of its inode number. These keep that out of the sign bit.
func emptyDirs(layers int) (dirs []string) {
	for i := range 1<<bits.Len(uint(layers)) - layers {
		dirs = append(dirs, fmt.Sprint("/empty", i))
	}
	return dirs
}

// mountRoot moves from the initramfs to the image: its shared disks, under
// an overlay that keeps this VM's changes on its own scratch disk.
func mountRoot(spec agent.Spec) error {
	layers := layerDirs(spec)
	for i, dir := range layers {
		device := rootDevice
		if layer := spec.UpperLayers - i; layer > 0 {
			device = "/dev/" + laterDevice(len(spec.Mounts)+layer-1)
		}
		// A package of format 1.0 has a journal, which could not be replayed on a read-only disk.
		if err := mount(device, dir, "ext4", unix.MS_RDONLY, "norecovery"); err != nil {
			return err
		}
	}
	empty := emptyDirs(len(layers))
	for _, dir := range empty {
		if err := mount("empty", dir, "tmpfs", unix.MS_RDONLY, ""); err != nil {
			return err
		}
	}
	if err := errors.Join(makeUpper("/scratch/upper", layers[0]), os.Mkdir("/scratch/work", 0o700)); err != nil {
		return err
	}
	lower := strings.Join(slices.Concat(layers, empty), ":")
	if err := mount("overlay", "/root", "overlay", 0, "lowerdir="+lower+",upperdir=/scratch/upper,workdir=/scratch/work,xino=on"); err != nil {
		return err
	}
	_ = os.Remove("/root/lost+found") // ext4's, not the image's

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
