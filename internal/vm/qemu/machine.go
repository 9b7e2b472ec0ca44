//go:build linux

package qemu

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/openenvvm/openenvvm/internal/vm/vmm"
)

// machine is a [vmm.Machine]. Its snapshot is a migration that leaves out the
// memory, which is in a file already.
type machine struct {
	*vmm.Process
	monitor *monitor
	dir     string
}

func (m *machine) Pause(ctx context.Context) error { return m.monitor.execute(ctx, "stop", nil, nil) }

func (m *machine) Resume(ctx context.Context) error { return m.monitor.execute(ctx, "cont", nil, nil) }

func (m *machine) Close() {
	m.Process.Close()
	_ = m.monitor.conn.Close()
}

func (m *machine) Save(ctx context.Context) error {
	return m.migrate(ctx, "migrate", os.O_WRONLY|os.O_CREATE|os.O_EXCL)
}

// SaveDevices uses a command that was made for Xen, but works on any machine.
func (m *machine) SaveDevices(ctx context.Context) error {
	return m.monitor.execute(ctx, "xen-save-devices-state", object{"filename": vmm.DevicesFile, "live": false}, nil)
}

func (m *machine) load(ctx context.Context) error {
	// Otherwise QEMU tells the network of the move, with packets that wake the host.
	if err := m.monitor.execute(ctx, "migrate-set-parameters", object{"announce-rounds": 0}, nil); err != nil {
		return err
	}
	if err := m.migrate(ctx, "migrate-incoming", os.O_RDONLY); err != nil {
		return err
	}
	return m.Resume(ctx)
}

// migrate moves the state of the devices to or from the state file.
func (m *machine) migrate(ctx context.Context, command string, openFlags int) error {
	state, err := os.OpenFile(filepath.Join(m.dir, vmm.StateFile), openFlags|unix.O_NOFOLLOW, 0o600)
	if err != nil {
		return err
	}
	defer state.Close()
	err = m.monitor.execute(ctx, "migrate-set-capabilities", object{"capabilities": []object{
		{"capability": "x-ignore-shared", "state": true},
		{"capability": "events", "state": true},
	}}, nil)
	if err == nil {
		err = m.monitor.execute(ctx, "getfd", object{"fdname": "state"}, state)
	}
	if err == nil {
		err = m.monitor.execute(ctx, command, object{"uri": "fd:state"}, nil)
	}
	if err != nil {
		return err
	}
	return m.monitor.awaitMigration(ctx)
}

// reserveMemory checks that the memory file can grow to its full size. If the
// disk filled under it, QEMU would die of a bus error that explains nothing.
func reserveMemory(config vmm.Config) error {
	var disk unix.Statfs_t
	if err := unix.Statfs(config.Dir, &disk); err != nil {
		return err
	}
	if free := disk.Bavail * uint64(disk.Bsize) >> 20; disk.Blocks > 0 && free < uint64(config.MemoryMiB) {
		return fmt.Errorf("the VM's memory needs %d MiB in %s, which has %d: %w", config.MemoryMiB, config.Dir, free, unix.ENOSPC)
	}
	file, err := os.OpenFile(filepath.Join(config.Dir, vmm.MemoryFile), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	if config.User != 0 {
		err = file.Chown(config.User, -1)
	}
	return errors.Join(err, file.Truncate(int64(config.MemoryMiB)<<20), file.Close())
}
