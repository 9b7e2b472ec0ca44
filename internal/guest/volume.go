//go:build linux

package guest

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/openenvvm/openenvvm/internal/guest/agent"
)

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
