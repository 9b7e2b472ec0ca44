//go:build linux

// Package vmm is what openenvvm asks of a virtual machine monitor.
package vmm

import (
	"context"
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
)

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
	Restore(ctx context.Context, config Config) (Machine, error)
}

// Config describes one machine.
type Config struct {
	bundle.Machine
	Dir string
	// Start starts the VMM's process, in the VM's network namespace.
	Start func(*exec.Cmd) error
	// Console gets the guest's console and the VMM's own messages.
	Console io.Writer
}

// Machine is a running VMM.
type Machine interface {
	Pause(ctx context.Context) error
	Resume(ctx context.Context) error
	// Save leaves a snapshot of a paused machine in its folder. The machine must
	// have been booted, and must not be resumed afterwards.
	Save(ctx context.Context) error

	PID() int
	// Exited is closed once the process has ended and its last words are written.
	Exited() <-chan struct{}
	// Close kills the process and waits for it.
	Close()
}
