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

	"golang.org/x/sys/unix"

	"github.com/openenvvm/openenvvm/internal/guest/agent"
	"github.com/openenvvm/openenvvm/internal/host/memory"
	"github.com/openenvvm/openenvvm/internal/host/sparse"
	"github.com/openenvvm/openenvvm/internal/network"
	"github.com/openenvvm/openenvvm/internal/vm/vmm"
)

// guestFile is the part of a snapshot that the host needs to talk to its guest.
const guestFile = "guest.json"

type savedGuest struct {
	versions
	// Whole is set if the memory file is all of the guest's memory. Otherwise the pages file is needed too.
	Whole  bool
	Token  string
	Server netip.AddrPort
	// Warnings are logged again at each restore, since they apply to every clone.
	Warnings []string
	// Connection is the one that was open at a capture, if any.
	Connection *network.Connection
	// Egress, if not nil, had replaced the factory's policy.
	Egress *network.Policy `json:",omitempty"`
	// Layout is nil if the guest's free pages cannot be identified.
	Layout *memory.Layout `json:",omitempty"`
	// Merged is set if the memory file was merged from an earlier capture.
	Merged bool `json:",omitempty"`
}

func (s savedGuest) write(dir string) error {
	text, _ := json.Marshal(s) // plain data cannot fail
	return os.WriteFile(filepath.Join(dir, guestFile), text, 0o600)
}

// Save stops a booted VM, and moves its memory, device state and scratch disk into dir,
// which must be in the cache. The VM must still be closed.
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
		if err := v.takeOut(name, filepath.Join(dir, name)); err != nil {
			return err
		}
	}
	if err := punchMemory(filepath.Join(dir, vmm.MemoryFile)); err != nil {
		return fmt.Errorf("making holes of the zeros in the snapshot: %w", err)
	}
	return savedGuest{versions: v.versions, Whole: true, Token: v.token, Server: v.server, Warnings: append(v.warnings, warning), Layout: v.readLayout(dir)}.write(dir)
}

// readLayout returns the memory layout of the snapshot in dir, or nil if its kernel does not
// describe it. Without a layout, captures of its clones include free pages.
func (v *VM) readLayout(dir string) *memory.Layout {
	file, err := openMemory(dir)
	if err != nil {
		return nil
	}
	defer file.Close()
	layout, err := memory.ReadLayout(file, int64(v.factory.config.Bundle.Machine.MemoryMiB)<<20, v.kernelNote, v.memoryEnd)
	if err != nil {
		v.factory.config.Log.Debugf("Forks and checkpoints will hold the pages that their guest has freed: %v", err)
		return nil
	}
	return layout
}

// openMemory opens a memory file without following symlinks, since a capture's file comes from a VMM's folder.
func openMemory(dir string) (*os.File, error) {
	return os.OpenFile(filepath.Join(dir, vmm.MemoryFile), os.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
}

// punchMemory turns zero pages into holes, since Firecracker writes every byte of memory. A file on tmpfs
// gets no holes: reading one allocates space there, so a full cache would crash running guests.
func punchMemory(path string) error {
	if memory.IsOnTmpfs(path) {
		return nil
	}
	return sparse.Punch(path)
}

func readGuest(dir string) (saved savedGuest, err error) {
	data, err := os.ReadFile(filepath.Join(dir, guestFile))
	if err == nil {
		err = json.Unmarshal(data, &saved)
	}
	if err != nil {
		return saved, fmt.Errorf("reading the snapshot: %w", err)
	}
	saved.versions = saved.orFirst()
	if saved.Protocol > agent.Protocol || saved.Hardware > vmm.Hardware {
		return saved, errors.New("a later release saved this guest; upgrade openenvvm")
	}
	return saved, nil
}
