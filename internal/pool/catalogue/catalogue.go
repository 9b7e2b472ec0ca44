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
	only *source
	// releases let packages from a registry be evicted.
	releases []func()
}

// Open checks the host, and takes targets: packages, and folders of them. A package
// that is the only target is checked too. The caller closes the catalogue, after its sources.
func Open(ctx context.Context, targets []string, options launch.Options) (_ *Catalogue, err error) {
	c := &Catalogue{index: index{named: map[string]string{}}, options: options}
	defer func() {
		if err != nil {
			err = errors.Join(err, c.Close())
		}
	}()
	if len(targets) == 1 && !isFolderOfPackages(targets[0]) {
		err = c.openOnly(ctx, targets[0])
	} else {
		err = c.openMany(ctx, targets)
	}
	if err == nil {
		c.work, err = vm.NewDir()
	}
	return c, err
}

func (c *Catalogue) openOnly(ctx context.Context, target string) error {
	options := c.options
	options.Package = target
	l, err := launch.New(ctx, options)
	if err != nil {
		return err
	}
	c.setHost(l.VMM)
	name := nameFor(target, l.Bundle)
	c.only = c.newSource(launch.Request{Package: name}, options, l.Bundle)
	c.only.launcher.Store(l)
	c.only.isDefault, c.only.info.Key = true, ""
	c.named[name], c.info = l.Bundle.Dir, c.only.info
	return nil
}

// nameFor takes the name of a package from a registry from its metadata, since its folder is a digest.
func nameFor(target string, pkg *bundle.Bundle) string {
	if registry.IsReference(target) {
		return pkg.Metadata.EnvName
	}
	return nameOf(pkg.Dir)
}

func (c *Catalogue) openMany(ctx context.Context, targets []string) error {
	for _, target := range targets {
		if err := c.add(ctx, target); err != nil {
			return err
		}
	}
	engine, err := launch.CheckHost(c.options)
	if err != nil {
		return err
	}
	c.setHost(engine)
	if c.info.Environment = fmt.Sprint(len(targets), " packages"); len(c.folders) > 0 {
		c.info.Environment, c.info.Dir = "the packages in "+strings.Join(targets, ", "), c.folders[0]
	}
	return nil
}

func (c *Catalogue) add(ctx context.Context, target string) error {
	dir, err := filepath.Abs(target)
	if err != nil {
		return err
	}
	name := nameOf(dir)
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
	c.info = machine.Info{VMM: engine.Name(), Emulated: engine.Emulated(), Cold: c.options.Cold, WarmWithReset: c.options.WarmEvery, Patience: launch.Patience(engine)}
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
	if c.only != nil {
		err = c.only.Close()
	}
	for _, release := range c.releases {
		release()
	}
	if c.work != nil {
		err = errors.Join(err, c.work.Remove())
	}
	return err
}

// Dir returns a private folder that lasts as long as the catalogue.
func (c *Catalogue) Dir() string { return c.work.Path }

// Info implements [machine.Catalogue].
func (c *Catalogue) Info() machine.Info { return c.info }

// Default implements [machine.Catalogue].
func (c *Catalogue) Default() machine.Source {
	if c.only == nil {
		return nil
	}
	return c.only
}

// Find implements [machine.Catalogue].
func (c *Catalogue) Find(request launch.Request) (machine.Source, error) {
	if c.only != nil {
		name := c.only.info.Request.Package
		if request.Package = cmp.Or(request.Package, name); request.Package == name && request.IsPlain() {
			return c.only, nil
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
	if c.only == nil {
		return checkpoint.NewSharedStore(c.Locate, quota, suffix)
	}
	l := c.only.launcher.Load()
	return checkpoint.NewStore(l.Bundle, l.Fit, quota, suffix)
}
