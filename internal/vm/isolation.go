//go:build linux

package vm

import (
	"sync"

	"github.com/openenvvm/openenvvm/internal/host/cgroup"
	"github.com/openenvvm/openenvvm/internal/host/memory"
	"github.com/openenvvm/openenvvm/internal/network"
	"github.com/openenvvm/openenvvm/internal/text/shell"
)

const (
	// vmmMiB is a VMM's own memory at most, QEMU's translated code included.
	vmmMiB = 320
	// vmmThreads allows for QEMU's pool of disk threads, beside the vCPUs.
	vmmThreads = 256
)

// cgroups returns the parent of all the VMMs' cgroups.
var cgroups = sync.OnceValues(func() (*cgroup.Parent, error) {
	parent, err := cgroup.Find()
	if err == nil {
		go parent.Sweep()
	}
	return parent, err
})

var warnOfNoLimits sync.Once

// isolation is a VMM's network namespace and cgroup. It can be reused by later VMs.
type isolation struct {
	namespace *network.Namespace
	// group is nil if the VMM has no limits.
	group *cgroup.Group
}

func (f *Factory) newIsolation(toSave bool) (*isolation, error) {
	namespace, err := network.New(f.config.Link)
	if err != nil {
		return nil, err
	}
	machine := f.config.Bundle.Machine
	limits := cgroup.Limits{CPUs: machine.VCPUs + 1, Threads: vmmThreads + machine.VCPUs, MemoryBytes: int64(machine.MemoryMiB+machine.MemoryMiB/32+vmmMiB) << 20}
	if toSave {
		limits.MemoryBytes += int64(machine.MemoryMiB) << 20 // for the file that the memory is written to
	}
	if memory.IsOnTmpfs(f.work.Path) {
		limits.MemoryBytes += f.config.DiskSize // Linux charges a file on tmpfs to its writer, and cannot reclaim it
	}
	i := &isolation{namespace: namespace}
	parent, err := cgroups()
	if err == nil {
		i.group, err = parent.New(limits)
	}
	if err != nil {
		warnOfNoLimits.Do(func() { f.config.Log.Warnf(`VMMs run without cgroup limits (%v); see "%s"`, err, shell.Self("doctor")) })
	}
	return i, nil
}

// release returns the isolation to a stock for reuse, or closes it. Reuse requires a cgroup: the next VMM gets
// the same UID, and only an empty cgroup proves that the last one left no process.
func (i *isolation) release(into *stock[*isolation]) {
	if into == nil || i.group == nil {
		i.close()
	} else if namespace := i.namespace.Recycle(); namespace != nil {
		into.put(&isolation{namespace, i.group})
	} else {
		i.group.Close()
	}
}

func (i *isolation) isUnused() bool {
	return i.group.IsEmpty() && !i.group.WasKilled() && i.namespace.CheckUnused() == nil
}

func (i *isolation) close() {
	i.namespace.Close()
	if i.group != nil {
		i.group.Close()
	}
}
