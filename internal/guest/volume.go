//go:build linux

package guest

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/openenvvm/openenvvm/internal/guest/agent"
)

// mountImageVolumes makes each VOLUME a file system of its own, on the scratch disk.
func mountImageVolumes(initramfs string, volumes []string) error {
	// Sorting puts a volume before those inside it.
	for i, volume := range slices.Sorted(slices.Values(volumes)) {
		if err := mountImageVolume(initramfs, filepath.Join("/", volume), fmt.Sprint(initramfs, "/scratch/volume", i)); err != nil {
			return fmt.Errorf("%s: %w", volume, err)
		}
	}
	return nil
}

func mountImageVolume(initramfs, volume, scratch string) error {
	if err := os.MkdirAll(volume, 0o755); err != nil {
		return err
	}
	target, err := filepath.EvalSymlinks(volume)
	if err != nil || target == "/" {
		return err
	}
	if err := makeUpper(scratch, target); err != nil {
		return err
	}
	if entries, _ := os.ReadDir(initramfs + "/image" + target); len(entries) == 0 {
		return unix.Mount(scratch, target, "", unix.MS_BIND, "")
	}
	// Docker copies what the image has there, but every clone would copy that again. With these
	// options an overlay renames folders and keeps hard links, as a plain file system does.
	content, err := os.Open(initramfs + "/image" + target)
	if err != nil {
		return err
	}
	defer content.Close()
	if err := os.Mkdir(scratch+".work", 0o700); err != nil {
		return err
	}
	return mount("overlay", target, "overlay", 0, fmt.Sprintf("lowerdir=%s:%s/empty,upperdir=%s,workdir=%[3]s.work,xino=on,index=on,redirect_dir=on",
		pathOf(content), initramfs, scratch))
}

// mountVolumes works from inside the image, so that its links resolve there.
func mountVolumes(targets []string) error {
	if len(targets) == 0 {
		return nil
	}
	const devices, disk = "/dev/.devices", "/dev/.disk"
	if err := mount("devtmpfs", devices, "devtmpfs", 0, ""); err != nil {
		return err
	}
	for i, target := range targets {
		// The volumes follow the root and the scratch disk.
		err := mount(fmt.Sprintf("%s/vd%c", devices, 'c'+i), disk, "ext4", unix.MS_RDONLY|unix.MS_NODEV, "")
		if err == nil {
			err = errors.Join(bind(disk+agent.VolumeContent, target), unix.Unmount(disk, 0))
		}
		if err != nil {
			return fmt.Errorf("%s: %w", target, err)
		}
	}
	return errors.Join(unix.Unmount(devices, 0), os.Remove(devices), os.Remove(disk))
}

func bind(source, target string) error {
	info, err := os.Stat(source)
	if err != nil {
		return err
	}
	if info.IsDir() {
		err = os.MkdirAll(target, 0o755)
	} else if _, missing := os.Stat(target); missing != nil {
		err = errors.Join(os.MkdirAll(filepath.Dir(target), 0o755), os.WriteFile(target, nil, 0o644))
	}
	if err != nil {
		return err
	}
	return unix.Mount(source, target, "", unix.MS_BIND, "")
}
