//go:build linux

// Package catalogue is the packages that a pool serves: it finds them by name, and opens each when it is first used.
package catalogue

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/bundle/registry"
	"github.com/openenvvm/openenvvm/internal/launch"
	"github.com/openenvvm/openenvvm/internal/pool/checkpoint"
	"github.com/openenvvm/openenvvm/internal/pool/machine"
	"github.com/openenvvm/openenvvm/internal/store/cache"
	"github.com/openenvvm/openenvvm/internal/store/workdir"
	"github.com/openenvvm/openenvvm/internal/vm"
	"github.com/openenvvm/openenvvm/internal/vm/vmm"
)

// Catalogue implements [machine.Catalogue].
type Catalogue struct {
	index
	options launch.Options
	info    machine.Info
	work    *workdir.Dir
	// only is the source of a pool that has one package.
	only atomic.Pointer[source]
	// store has the checkpoints, and versions counts the times that the only package has been replaced.
	store    *checkpoint.Store
	versions int
	// releases let packages from a registry be evicted.
	releases []func()
}

// Target is a package, or a folder of them.
type Target struct {
	Path string
	// Name, if empty, comes from the path.
	Name string
}

// Open checks the host, and takes the targets. A package
// that is the only target is checked too. The caller closes the catalogue, after its sources.
func Open(ctx context.Context, targets []Target, options launch.Options) (_ *Catalogue, err error) {
	c := &Catalogue{index: index{named: map[string]string{}}, options: options}
	defer func() {
		if err != nil {
			err = errors.Join(err, c.Close())
		}
	}()
	if len(targets) == 1 && !isFolderOfPackages(targets[0].Path) {
		err = c.openOnly(ctx, targets[0])
	} else {
		err = c.openMany(ctx, targets)
	}
	if err == nil {
		c.work, err = vm.NewDir()
	}
	return c, err
}

func (c *Catalogue) openOnly(ctx context.Context, target Target) error {
	options := c.options
	options.Package = target.Path
	l, err := launch.New(ctx, options)
	if err != nil {
		return err
	}
	c.setHost(l.VMM)
	name := cmp.Or(target.Name, nameFor(target.Path, l.Bundle))
	only := c.newDefault(name, "", options, l)
	c.only.Store(only)
	c.named[name], c.info = l.Bundle.Dir, only.info
	return nil
}

func (c *Catalogue) newDefault(name, key string, options launch.Options, l *launch.Launcher) *source {
	s := c.newSource(launch.Request{Package: name}, options, l.Bundle)
	s.launcher.Store(l)
	s.isDefault, s.info.Key = true, key
	return s
}

// nameFor takes the name of a package from a registry from its metadata, since its folder is a digest.
func nameFor(target string, pkg *bundle.Bundle) string {
	if registry.IsReference(target) {
		return pkg.Metadata.EnvName
	}
	return nameOf(pkg.Dir)
}

func (c *Catalogue) openMany(ctx context.Context, targets []Target) error {
	var paths []string
	for _, target := range targets {
		if err := c.add(ctx, target.Path, target.Name); err != nil {
			return err
		}
		paths = append(paths, cmp.Or(target.Name, target.Path))
	}
	engine, err := launch.CheckHost(c.options)
	if err != nil {
		return err
	}
	c.setHost(engine)
	c.info.Environment = fmt.Sprint(len(targets), " packages")
	if len(c.folders) > 0 {
		c.info.Environment, c.info.Dir = "the packages in "+strings.Join(paths, ", "), c.folders[0]
	}
	return nil
}

func (c *Catalogue) add(ctx context.Context, target, name string) error {
	dir, err := filepath.Abs(target)
	if err != nil {
		return err
	}
	name = cmp.Or(name, nameOf(dir))
	// A broken package fails only its own sessions, but a path that leads nowhere is a mistake in the command.
	if _, err := os.Stat(target); err != nil {
		pkg, release, err := registry.Open(ctx, target, registry.LogProgress(c.options.Log))
		if err != nil {
			return err
		}
		c.releases, name, dir = append(c.releases, release), nameFor(target, pkg), pkg.Dir
	} else if isFolderOfPackages(dir) {
		c.folders = append(c.folders, dir)
		return nil
	}
	if other, taken := c.named[name]; taken && other != dir {
		return fmt.Errorf("two packages are named %q, one of them %s; rename one's folder", name, target)
	}
	c.named[name] = dir
	return nil
}

func (c *Catalogue) setHost(engine vmm.VMM) {
	c.info = machine.Info{VMM: engine.Name(), Emulated: engine.Emulated(), Cold: c.options.Cold, WarmWithReset: c.options.WarmEvery, ResetAhead: c.options.ResetAhead, Patience: launch.Patience(engine)}
}

func (c *Catalogue) newSource(request launch.Request, options launch.Options, pkg *bundle.Bundle) *source {
	info, size := c.info, options.MachineOf(pkg)
	info.Request, info.Dir, info.Environment, info.GuestBytes = request, pkg.Dir, pkg.Metadata.EnvName, int64(size.MemoryMiB)<<20
	info.NoServer, info.Shell = options.NoServer || pkg.Metadata.NoServer, pkg.Metadata.Image.ShellOrDefault()
	egress, _ := options.Policy(pkg.Metadata) // no VM starts if it cannot be read
	info.WidestEgress, info.Healthcheck = egress.Widest(), pkg.Metadata.Image.Healthcheck
	// Format 1.0 states no digests, so the time tells one version from the next.
	var written int64
	if metadata, err := os.Stat(pkg.Path(bundle.MetadataFile)); err == nil && pkg.Legacy {
		written = metadata.ModTime().UnixNano()
	}
	info.Key = cache.Key(request, pkg.Dir, pkg.Metadata, size, written)
	return &source{info: info, options: options, opening: make(chan struct{}, 1)}
}

// Close releases the packages, and removes the catalogue's folder.
func (c *Catalogue) Close() (err error) {
	if only := c.only.Load(); only != nil {
		err = only.Close()
	}
	for _, release := range c.releases {
		release()
	}
	if c.work != nil {
		err = errors.Join(err, c.work.Remove())
	}
	return err
}

// Info implements [machine.Catalogue].
func (c *Catalogue) Info() machine.Info { return c.info }

// Default implements [machine.Catalogue].
func (c *Catalogue) Default() machine.Source {
	if only := c.only.Load(); only != nil {
		return only
	}
	return nil
}

// Find implements [machine.Catalogue].
func (c *Catalogue) Find(request launch.Request) (machine.Source, error) {
	if only := c.only.Load(); only != nil {
		name := only.info.Request.Package
		request.Package = cmp.Or(request.Package, name)
		if request.Package == name && request.IsPlain() {
			return only, nil
		}
	}
	dir := c.Locate(request.Package)
	if dir == "" {
		return nil, &machine.UnknownError{Name: request.Package, Near: c.near(request.Package)}
	}
	pkg, err := bundle.Open(dir)
	if err != nil {
		return nil, machine.Broken(request.Package, err)
	}
	options, err := c.options.With(request, pkg)
	if err != nil {
		return nil, err
	}
	options.Package = dir
	return c.newSource(request, options, pkg), nil
}

// NewStore returns the store for the checkpoints of the catalogue's packages.
func (c *Catalogue) NewStore(quota int64, suffix string) *checkpoint.Store {
	only := c.only.Load()
	if only == nil {
		return checkpoint.NewSharedStore(c.Locate, quota, suffix)
	}
	l := only.launcher.Load()
	c.store = checkpoint.NewStore(l.Bundle, l.Compatibility, quota, suffix)
	return c.store
}
