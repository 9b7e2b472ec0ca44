//go:build linux

package vm

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"

	"github.com/openenvvm/openenvvm/internal/sparse"
	"github.com/openenvvm/openenvvm/internal/vm/vmm"
)

// guestFile is the part of a snapshot that the host needs to talk to its guest.
const guestFile = "guest.json"

type savedGuest struct {
	Token  string
	Server netip.AddrPort
	// Warnings are repeated at each restore, since they hold for each.
	Warnings []string
}

// Save ends a VM that was booted, and leaves its memory, devices and scratch
// disk, all from one instant, in dir. That must be in the cache, since the
// files are moved. The VM must still be closed.
func (v *VM) Save(ctx context.Context, dir string) error {
	warning, err := v.agent.Prepare(ctx)
	if err != nil {
		return v.explain(ctx, err)
	}
	if err := v.machine.Pause(ctx); err != nil {
		return err
	}
	if err := v.machine.Save(ctx); err != nil {
		return v.withConsole(err)
	}
	v.machine.Close()
	for _, name := range []string{vmm.MemoryFile, vmm.StateFile, vmm.ScratchFile} {
		if err := errors.Join(os.Chmod(v.path(name), 0o600), os.Rename(v.path(name), filepath.Join(dir, name))); err != nil {
			return err
		}
	}
	saved, err := json.Marshal(savedGuest{Token: v.token, Server: v.server, Warnings: append(v.warnings, warning)})
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, guestFile), saved, 0o600)
}

// Restore starts a VM from what Save left in dir, and returns once it has the
// right time and randomness of its own. The VM outlives ctx.
func (t *Template) Restore(ctx context.Context, dir string, output Output) (*VM, error) {
	var saved savedGuest
	data, err := os.ReadFile(filepath.Join(dir, guestFile))
	if err == nil {
		err = json.Unmarshal(data, &saved)
	}
	if err != nil {
		return nil, fmt.Errorf("reading the snapshot: %w", err)
	}
	return t.start(ctx, saved.Token, func(ctx context.Context, v *VM, config vmm.Config) error {
		v.server = saved.Server
		err := errors.Join(
			os.Symlink(filepath.Join(dir, vmm.MemoryFile), v.path(vmm.MemoryFile)),
			os.Symlink(filepath.Join(dir, vmm.StateFile), v.path(vmm.StateFile)),
			sparse.Copy(v.path(vmm.ScratchFile), filepath.Join(dir, vmm.ScratchFile)),
		)
		if err != nil {
			return err
		}
		if err := v.startMachine(func() (vmm.Machine, error) { return t.config.VMM.Restore(ctx, config) }); err != nil {
			return err
		}
		if err := v.attach(ctx, output); err != nil {
			return err
		}
		warning, err := v.agent.Refresh(ctx)
		v.warn(append(saved.Warnings, warning)...)
		return v.explain(ctx, err)
	})
}
