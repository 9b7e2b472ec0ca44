//go:build linux

package catalogue

import (
	"context"
	"errors"
	"fmt"

	"github.com/openenvvm/openenvvm/internal/launch"
	"github.com/openenvvm/openenvvm/internal/pool/machine"
	"github.com/openenvvm/openenvvm/internal/vm"
)

// Replacer is a pool with one package.
type Replacer interface {
	Replace(context.Context, machine.Source) error
}

// Replace gives the name of a target to a later version, if a VM of that starts. In a pool of many packages
// the lines of that VM go to output. It comes after NewStore, and calls for one name must not overlap.
func (c *Catalogue) Replace(ctx context.Context, target Target, pool Replacer, output vm.Output) error {
	options := c.options
	options.Package = target.Path
	l, err := launch.New(ctx, options)
	if err != nil {
		return err
	}
	if c.only.Load() == nil {
		err = errors.Join(tryVM(ctx, l, output), l.Close())
	} else {
		err = c.replaceOnly(ctx, target.Name, options, l, pool)
	}
	if err == nil {
		c.move(target.Name, l.Bundle.Dir)
	}
	return err
}

// tryVM also takes the snapshot, so that no session has to wait for it.
func tryVM(ctx context.Context, l *launch.Launcher, output vm.Output) error {
	guest, err := l.First(ctx, output)
	if err != nil {
		return err
	}
	return guest.Close()
}

func (c *Catalogue) replaceOnly(ctx context.Context, name string, options launch.Options, l *launch.Launcher, pool Replacer) error {
	// An edit may be undone while sessions of the first version go on, so the contents cannot be the key.
	c.versions++
	next := c.newDefault(name, fmt.Sprint("version ", c.versions), options, l)
	if err := pool.Replace(ctx, next); err != nil {
		return err
	}
	c.store.Replace(l.Bundle, l.Compatibility)
	c.only.Store(next)
	return nil
}
