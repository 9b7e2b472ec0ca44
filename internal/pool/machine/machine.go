//go:build linux

// Package machine is what a pool needs of its VMs and their host. The pool
// reaches neither in any other way, so it can be tested without them.
package machine

import (
	"context"
	"net"
	"time"

	"github.com/openenvvm/openenvvm/internal/guest/agent"
	"github.com/openenvvm/openenvvm/internal/pool/postmortem"
	"github.com/openenvvm/openenvvm/internal/vm"
)

// Machine is a running guest. Its methods are those of [vm.VM], which documents them.
type Machine interface {
	Life() context.Context
	WhileAlive(context.Context) (context.Context, context.CancelFunc)
	Kill(cause error)
	Close() error

	Dial(context.Context) (net.Conn, error)
	Inherited() net.Conn
	Open(context.Context, agent.Task) (net.Conn, error)
	Flush(context.Context)

	StandBy(context.Context) error
	Wake(context.Context) error
	SetLowPriority(low bool)
	CheckRoom(clones int) error
	Capture(dir string, conn net.Conn) (paused time.Duration, err error)

	PID() int
	DiskUse() int64
	MemoryUse() int64
}

// Source starts the machines of one package. It is safe for concurrent use.
type Source interface {
	Info() Info
	// First starts the first machine, which may take a snapshot. Next starts each later one.
	First(context.Context, vm.Output) (Machine, error)
	Next(context.Context, vm.Output) (Machine, error)

	// TempDir makes a folder to capture a machine into. The caller removes it.
	TempDir() (string, error)
	// Restore starts a clone of the capture in dir, and ChangedBytes returns how much memory that copies.
	Restore(ctx context.Context, dir string, scope agent.Scope, output vm.Output) (Machine, error)
	ChangedBytes(dir string) (int64, error)
	// Keep saves a failed episode, and removes those before the last few.
	Keep(m Machine, e postmortem.Episode, last int) error

	Host
}

// Host tells what is left for more machines.
type Host interface {
	FreeMemory() int64
	FreeDisk() (bytes int64, known bool)
	Descriptors() (open, limit int)
}

// Info is what all the machines of a source have in common.
type Info struct {
	Environment, VMM string
	Emulated         bool
	// Cold says that each is booted, so it shares no memory and cannot be captured.
	Cold bool
	// WarmWithReset says that each is to be reset once before it stands by.
	WarmWithReset bool
	GuestBytes    int64
	// Patience is how long a warm-up request may take.
	Patience time.Duration
}
