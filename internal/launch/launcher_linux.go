package launch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/bundle/registry"
	"github.com/openenvvm/openenvvm/internal/guest/agent"
	"github.com/openenvvm/openenvvm/internal/network"
	"github.com/openenvvm/openenvvm/internal/store/cache"
	"github.com/openenvvm/openenvvm/internal/store/snapshot"
	"github.com/openenvvm/openenvvm/internal/vm"
	"github.com/openenvvm/openenvvm/internal/vm/initramfs"
	"github.com/openenvvm/openenvvm/internal/vm/vmm"
	"github.com/openenvvm/openenvvm/internal/vm/volume"
)

// restoreTimeout is far beyond any restore that will succeed, even on a crowded host.
const restoreTimeout = 3 * time.Minute

// These are about the host, and a pool may open thousands of packages.
var warnOfEmulation, warnOfWeakness sync.Once

// Launcher starts VMs of one package.
type Launcher struct {
	Bundle        *bundle.Bundle
	VMM           vmm.VMM
	Compatibility vm.Compatibility

	options  Options
	template *vm.Template
	snapshot *snapshot.Snapshot
	spares   *vm.Spares
	volumes  []volume.Disk
	// release lets a package from a registry be evicted.
	release func()
	// hasBooted keeps a pool that boots every VM from telling of each.
	hasBooted atomic.Bool
}

// New checks the package and the host. The caller closes the launcher, after its VMs.
func New(ctx context.Context, options Options) (_ *Launcher, err error) {
	l := &Launcher{options: options}
	if l.Bundle, l.release, err = registry.Open(ctx, options.Package, registry.LogProgress(options.Log)); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, l.Close())
		}
	}()
	options.Env = slices.Concat(l.Bundle.Metadata.Variables, options.Env)
	options.NoInit = options.NoInit || l.Bundle.Metadata.NoInit
	options.NoServer = options.NoServer || l.Bundle.Metadata.NoServer
	if len(options.Command) == 0 {
		options.Command = l.Bundle.Metadata.Command
	}
	l.options = options
	if options.NoServer && l.Bundle.Legacy {
		return nil, errors.New("a package of format 1.0 can run only its server; convert it again for --no-server")
	}
	l.Bundle.Machine = options.MachineOf(l.Bundle)
	config := vm.Config{Bundle: l.Bundle, Link: options.Link, DiskSize: options.diskSize(l.Bundle.Metadata), FallbackKernel: l.defaultKernel, Log: options.Log}
	if config.Process, err = options.Process(l.Bundle.Metadata.Image); err != nil {
		return nil, err
	}
	if config.Egress, err = options.Policy(l.Bundle.Metadata); err != nil {
		return nil, err
	}
	if l.Bundle.Legacy && config.Link.Guest.Addr().String() != network.DefaultAddress {
		options.Log.Warnf("Ignoring --ip, as the package's /init.sh gives the guest %s", network.DefaultAddress)
		config.Link, _ = network.ParseLink(network.DefaultAddress)
	}
	if l.Bundle.Metadata.WantsGPU {
		options.Log.Warn(bundle.NoGPU)
	}
	if l.VMM, err = CheckHost(options); err != nil {
		return nil, err
	}
	if l.VMM.Emulated() {
		config.Process.Env = patientWithWorkers(config.Process)
	}
	for _, v := range options.Volumes {
		disk, err := v.Open(ctx, options.Log)
		if err != nil {
			return nil, err
		}
		l.volumes = append(l.volumes, disk)
	}
	config.VMM, config.Volumes = l.VMM, l.volumes
	if l.template, err = vm.NewTemplate(ctx, config); err != nil {
		return nil, err
	}
	l.Compatibility, err = l.template.Compatibility()
	return l, err
}

// CheckHost returns the VMM that the options choose, if this host can run VMs.
func CheckHost(options Options) (vmm.VMM, error) {
	if err := network.Check(); err != nil {
		return nil, err
	}
	engine, why, err := vm.ChooseVMM(options.VMM)
	if err != nil {
		return nil, err
	}
	if engine.Emulated() {
		warnOfEmulation.Do(func() { options.Log.Warnf("Using QEMU emulation, which is slower and no security boundary: %s", why) })
	}
	if weakness := engine.Jail().Weakness; weakness != "" {
		warnOfWeakness.Do(func() { options.Log.Warn(weakness) })
	}
	return engine, nil
}

// Close releases the snapshot and removes the launcher's files.
func (l *Launcher) Close() (err error) {
	defer l.release()
	if l.spares != nil {
		l.spares.Close()
	}
	if l.template != nil {
		err = l.template.Close()
	}
	for _, disk := range l.volumes {
		err = errors.Join(err, disk.Close())
	}
	if l.snapshot != nil {
		err = errors.Join(err, l.snapshot.Close())
	}
	return err
}

// First starts the first VM, and builds the snapshot if there is none that
// restores. Once it has succeeded, Next starts more.
func (l *Launcher) First(ctx context.Context, output vm.Output) (*vm.VM, error) {
	if l.options.Cold {
		return l.Boot(ctx, output)
	}
	// A checkpoint keeps its old agent, but a warm snapshot is only a cache, and gets this build's.
	init, err := initramfs.InitIdentity()
	if err != nil {
		return nil, err
	}
	key := cache.Key(l.Compatibility, init, l.options.WarmReset, l.options.GuestPort, l.Bundle.Metadata.PortHints)
	open := func() (*snapshot.Snapshot, error) { return l.openWarmSnapshot(ctx, key, output) }
	if l.options.NoServer {
		key = cache.Key(l.template.BlankKey(l.Compatibility), init)
		open = func() (*snapshot.Snapshot, error) { return snapshot.Open(ctx, key, l.blankBuilder(ctx)) }
	}
	for {
		if l.snapshot == nil {
			if l.snapshot, err = open(); err != nil {
				return nil, err
			}
		}
		guest, err := l.Restore(ctx, l.snapshot.Dir, agent.ReseedUnseeded, output)
		if err == nil && l.spares == nil {
			if l.spares, err = l.template.NewSpares(l.snapshot.Dir); err != nil {
				return nil, errors.Join(err, guest.Close())
			}
		}
		if err == nil {
			return l.withImage(ctx, guest)
		} else if l.snapshot.Built || ctx.Err() != nil || vm.IsHostFault(err) {
			return nil, err
		}
		damaged := l.snapshot
		l.snapshot = nil
		if damaged.Discard() != nil {
			return nil, err
		}
		l.options.Log.Warnf("Taking the snapshot again, as it did not restore: %v", err)
	}
}

// Next starts one more VM. If that is yielding, it gives way to those that run until it is ready. It is safe for concurrent use.
func (l *Launcher) Next(ctx context.Context, yielding bool, output vm.Output) (*vm.VM, error) {
	if l.options.Cold {
		return l.Boot(ctx, output)
	}
	guest, err := restoreInTime(ctx, func(ctx context.Context) (*vm.VM, error) { return l.spares.Restore(ctx, yielding, output) })
	if err != nil {
		return nil, err
	}
	return l.withImage(ctx, guest)
}

// Bare starts one more VM with none of our work around it; see [vm.Template.RestoreBare].
func (l *Launcher) Bare(ctx context.Context) (*vm.VM, time.Time, error) {
	return l.template.RestoreBare(ctx, l.snapshot.Dir)
}

// TimeKernel is [vm.Template.TimeKernel], within the time that a boot may take.
func (l *Launcher) TimeKernel(ctx context.Context, dir string) (time.Duration, error) {
	ctx, cancel := context.WithTimeout(ctx, cmp.Or(l.options.BootTimeout, defaultBootTimeout))
	defer cancel()
	return l.template.TimeKernel(ctx, dir)
}

// Options returns options that give these VMs again, from any working folder.
func (l *Launcher) Options() Options {
	options := l.options
	options.Package, options.VMM = l.Bundle.Dir, l.VMM.Name()
	return options
}

// TempDir makes a folder to capture a VM into. The caller removes it.
func (l *Launcher) TempDir() (string, error) { return l.template.TempDir("fork-") }

// Restore starts a VM from the snapshot or the capture in dir.
func (l *Launcher) Restore(ctx context.Context, dir string, scope agent.Scope, output vm.Output) (*vm.VM, error) {
	return restoreInTime(ctx, func(ctx context.Context) (*vm.VM, error) { return l.template.Restore(ctx, dir, scope, output) })
}

func restoreInTime(ctx context.Context, restore func(context.Context) (*vm.VM, error)) (*vm.VM, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, restoreTimeout, fmt.Errorf("the VM did not answer within %v", restoreTimeout))
	defer cancel()
	guest, err := restore(ctx)
	if err != nil {
		return nil, fmt.Errorf("restoring the snapshot: %w", err)
	}
	return guest, nil
}

// Patience is how long a warm-up request may take.
func (l *Launcher) Patience() time.Duration { return Patience(l.VMM) }

// Patience is [Launcher.Patience] for any package on a VMM.
func Patience(engine vmm.VMM) time.Duration {
	if engine.Emulated() {
		return 2 * time.Minute
	}
	return time.Minute
}
