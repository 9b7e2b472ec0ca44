//go:build linux

package confine

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// AllowDevicesAndPrograms makes dir fit for a jail, where its mount forbids either. Only the calling thread
// and its children see the change. The thread must be locked, and must end with its goroutine.
func AllowDevicesAndPrograms(dir string) error {
	var disk unix.Statfs_t
	if err := unix.Statfs(dir, &disk); err != nil || disk.Flags&(unix.ST_NODEV|unix.ST_NOEXEC) == 0 {
		return err
	}
	err := unix.Unshare(unix.CLONE_NEWNS)
	if err == nil {
		err = unix.Mount("", "/", "", unix.MS_SLAVE|unix.MS_REC, "")
	}
	if err == nil {
		err = unix.Mount(dir, dir, "", unix.MS_BIND, "")
	}
	if err == nil {
		err = unix.Mount("", dir, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_NOSUID, "")
	}
	if err != nil {
		return fmt.Errorf("the cache is mounted nodev or noexec, which the jail's own mount could not undo: %w; set OPENENVVM_CACHE to a folder on another disk", err)
	}
	return nil
}
