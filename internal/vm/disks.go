//go:build linux

package vm

import (
	"context"
	"fmt"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/host/sparse"
	"github.com/openenvvm/openenvvm/internal/store/snapshot"
	"github.com/openenvvm/openenvvm/internal/vm/vmm"
)

// findDisks notes where the disks are that all VMs share. A VMM in a chroot
// needs hard links to them, so the cache gets a copy of the root disk: a link to
// the package's own would change it, and may not cross file systems.
func (t *Template) findDisks(ctx context.Context) (err error) {
	t.disks = map[string]string{vmm.RootFile: t.path(bundle.RootfsFile)}
	for i, disk := range t.config.Volumes {
		t.disks[vmm.VolumeFile(i)] = disk.Path()
	}
	if t.config.VMM.Jail().Root == "" {
		return nil
	}
	t.staged, err = snapshot.Open(ctx, "disk-"+t.config.Bundle.Metadata.Files[bundle.RootfsFile].SHA256[:32], snapshot.Builder{
		Label:   t.config.Bundle.Metadata.EnvName,
		Waiting: func() { t.config.Log.Info("Waiting for another process, which is copying the root disk") },
		Build: func(dir string) error {
			return sparse.Copy(filepath.Join(dir, vmm.RootFile), t.path(bundle.RootfsFile))
		},
	})
	if err != nil {
		return fmt.Errorf("copying the root disk for the jail: %w", err)
	}
	t.disks[vmm.RootFile] = filepath.Join(t.staged.Dir, vmm.RootFile)
	for _, path := range t.disks {
		if err := share(path, false); err != nil {
			return err
		}
	}
	return nil
}

// FreeDisk returns the bytes that are free in the cache, and false if that is not known.
func (t *Template) FreeDisk() (bytes int64, known bool) {
	var disk unix.Statfs_t
	err := unix.Statfs(t.work.Path, &disk)
	return int64(disk.Bavail) * disk.Bsize, err == nil && disk.Blocks > 0
}

func (t *Template) checkRoom(needed int64) error {
	if free, known := t.FreeDisk(); known && free < needed {
		return fmt.Errorf("this needs %d MiB in the cache, which has %d: %w", needed>>20, free>>20, unix.ENOSPC)
	}
	return nil
}

// DiskUse returns the bytes that the guest's writes take on the host.
func (v *VM) DiskUse() int64 {
	var scratch unix.Stat_t
	_ = unix.Lstat(v.path(vmm.ScratchFile), &scratch) // it has none once it is closed
	return scratch.Blocks * 512
}
