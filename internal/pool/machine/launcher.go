//go:build linux

package machine

import (
	"context"
	"os"

	"github.com/openenvvm/openenvvm/internal/guest/agent"
	"github.com/openenvvm/openenvvm/internal/host/memory"
	"github.com/openenvvm/openenvvm/internal/launch"
	"github.com/openenvvm/openenvvm/internal/network"
	"github.com/openenvvm/openenvvm/internal/pool/postmortem"
	"github.com/openenvvm/openenvvm/internal/vm"
)

// NewSource returns the source of a launcher's VMs.
func NewSource(l *launch.Launcher) Source { return launcher{l} }

type launcher struct{ *launch.Launcher }

func started(guest *vm.VM, err error) (Machine, error) {
	if err != nil {
		return nil, err
	}
	return guest, nil
}

func (l launcher) Info() Info {
	return Info{
		Environment: l.Bundle.Metadata.EnvName, VMM: l.VMM.Name(), Emulated: l.VMM.Emulated(), Cold: l.Cold(),
		WarmWithReset: l.Options().WarmEvery, GuestBytes: int64(l.Bundle.Machine.MemoryMiB) << 20, Patience: l.Patience(),
	}
}

func (l launcher) First(ctx context.Context, output vm.Output) (Machine, error) {
	return started(l.Launcher.First(ctx, output))
}

func (l launcher) Next(ctx context.Context, output vm.Output) (Machine, error) {
	return started(l.Launcher.Next(ctx, output))
}

func (l launcher) Restore(ctx context.Context, dir string, scope agent.Scope, output vm.Output) (Machine, error) {
	return started(l.Launcher.Restore(ctx, dir, scope, output))
}

func (launcher) ChangedBytes(dir string) (int64, error) { return vm.ChangedBytes(dir) }

func (l launcher) Keep(m Machine, e postmortem.Episode, last int) error {
	return postmortem.Keep(l.Launcher, m.(*vm.VM), e, last)
}

func (launcher) FreeMemory() int64 { return memory.Available() }

func (launcher) Descriptors() (open, limit int) {
	limit = network.DescriptorLimit()
	entries, err := os.ReadDir("/proc/self/fd")
	if err != nil {
		return limit, limit // not even one is left to read the list with
	}
	return len(entries), limit
}
