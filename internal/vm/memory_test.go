//go:build linux

package vm

import (
	"os"
	"testing"

	"github.com/openenvvm/openenvvm/internal/vm/vmm"
)

type thisProcess struct{ vmm.Machine }

func (thisProcess) PID() int { return os.Getpid() }

// The jailer copies Firecracker for each VM, and /proc counts those pages as a file's.
func TestMemoryUseCountsTheJailsCopyOfTheProgram(t *testing.T) {
	const copied = 1 << 40
	v := &VM{machine: thisProcess{}}
	v.jail.CopiedBytes = copied
	if used := v.MemoryUse(); used <= copied {
		t.Errorf("got %d, want the copy and the process's own pages", used)
	}
}
