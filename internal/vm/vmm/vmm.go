//go:build linux

// Package vmm is what openenvvm asks of a virtual machine monitor.
package vmm

import (
	"context"
	"fmt"
	"io"
	"os/exec"

	"github.com/openenvvm/openenvvm/internal/bundle"
)

// The files in a VM's folder. The VMM runs there and is given these relative
// names, so that a snapshot, which records them, fits any VM's folder.
const (
	KernelFile    = "vmlinux"
	InitramfsFile = "initramfs"
	RootFile      = "root.ext4"
	ScratchFile   = "scratch.ext4"
	// MemoryFile and StateFile are what Save writes and Restore reads.
	MemoryFile = "memory"
	StateFile  = "state"
	// DevicesFile is what SaveDevices writes. It can serve as a StateFile.
	DevicesFile = "devices"
)

// VolumeFile names a volume's disk, counted from zero.
func VolumeFile(index int) string { return fmt.Sprintf("volume%d.ext4", index) }

// VMM starts machines.
type VMM interface {
	Name() string
	// Emulated reports that guests run without KVM.
	Emulated() bool
	// Identity changes whenever snapshots from before may no longer fit.
	Identity() string
	// Boot starts a guest from the kernel in its folder.
	Boot(ctx context.Context, config Config, kernelArgs []string) (Machine, error)
	// Restore starts a guest from the snapshot in its folder, which it only reads.
	// If patch is not nil, it gets the process once that has mapped the memory
	// file privately, and before the guest runs.
	Restore(ctx context.Context, config Config, patch func(pid int) error) (Machine, error)
}

// Describe names a VMM for a report.
func Describe(v VMM) string {
	if v.Emulated() {
		return v.Name() + " under emulation"
	}
	return v.Name() + " on KVM"
}

// Config describes one machine.
type Config struct {
	bundle.Machine
	Dir string
	// Volumes is how many read-only disks follow the root and the scratch disk.
	Volumes int
	// ToSave says that a machine is booted in order to call Save.
	ToSave bool
	// Start starts the VMM's process, in the VM's network namespace.
	Start func(*exec.Cmd) error
	// Console gets the guest's console and the VMM's own messages.
	Console io.Writer
}

// Disks returns the disks' files, in the order that the guest must find them.
func (c Config) Disks() []string {
	disks := []string{RootFile, ScratchFile}
	for i := range c.Volumes {
		disks = append(disks, VolumeFile(i))
	}
	return disks
}

// Machine is a running VMM.
type Machine interface {
	Pause(ctx context.Context) error
	Resume(ctx context.Context) error
	// Save leaves a snapshot of a paused machine in its folder. The machine must
	// have been booted for that, and must not be resumed afterwards.
	Save(ctx context.Context) error
	// SaveDevices saves all but the memory of a paused machine, which must have
	// been restored, and may be resumed afterwards.
	SaveDevices(ctx context.Context) error

	PID() int
	// Exited is closed once the process has ended and its last words are written.
	Exited() <-chan struct{}
	// Close kills the process and waits for it.
	Close()
}
