//go:build linux

package catalogue

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/openenvvm/openenvvm/internal/guest/agent"
	"github.com/openenvvm/openenvvm/internal/launch"
	"github.com/openenvvm/openenvvm/internal/pool/checkpoint"
	"github.com/openenvvm/openenvvm/internal/pool/machine"
	"github.com/openenvvm/openenvvm/internal/pool/postmortem"
	"github.com/openenvvm/openenvvm/internal/vm"
)

// source implements [machine.Source] with a launcher, which it makes when that is first needed.
type source struct {
	info    machine.Info
	options launch.Options
	// isDefault says that it is a version of the pool's only package, which checkpoints need not name.
	isDefault bool
	// opening is held while the launcher is made.
	opening  chan struct{}
	launcher atomic.Pointer[launch.Launcher]
}

func (s *source) open(ctx context.Context) (*launch.Launcher, error) {
	select {
	case s.opening <- struct{}{}:
		defer func() { <-s.opening }()
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	if l := s.launcher.Load(); l != nil {
		return l, nil
	}
	l, err := launch.New(ctx, s.options)
	if err != nil && ctx.Err() == nil && !vm.IsHostFault(err) {
		return nil, machine.Broken(s.info.Request.Package, err)
	}
	s.launcher.Store(l)
	return l, err
}

func started(guest *vm.VM, err error) (machine.Machine, error) {
	if err != nil {
		return nil, err
	}
	return guest, nil
}

func (s *source) Info() machine.Info { return s.info }

func (s *source) First(ctx context.Context, output vm.Output) (machine.Machine, error) {
	l, err := s.open(ctx)
	if err != nil {
		return nil, err
	}
	return started(l.First(ctx, output))
}

func (s *source) Restore(ctx context.Context, dir string, scope agent.Scope, output vm.Output) (machine.Machine, error) {
	l, err := s.open(ctx)
	if err != nil {
		return nil, err
	}
	return started(l.Restore(ctx, dir, scope, output))
}

func (s *source) Checkpoints(ctx context.Context, all *checkpoint.Store) (*checkpoint.Store, error) {
	l, err := s.open(ctx)
	if err != nil {
		return all, err
	} else if s.isDefault {
		return all.For(l.Bundle, l.Compatibility, launch.Request{}), nil
	}
	return all.For(l.Bundle, l.Compatibility, s.info.Request), nil
}

// These come only once a machine has started, and so the launcher is there.

func (s *source) Next(ctx context.Context, yielding bool, output vm.Output) (machine.Machine, error) {
	return started(s.launcher.Load().Next(ctx, yielding, output))
}

func (s *source) Keep(m machine.Machine, e postmortem.Episode, last int) error {
	return postmortem.Keep(s.launcher.Load(), m.(*vm.VM), e, last)
}

func (s *source) TempDir() (string, error) {
	if l := s.launcher.Load(); l != nil {
		return l.TempDir()
	}
	return "", errors.New("the session has no VM yet")
}

func (*source) ChangedBytes(dir string) (int64, error) { return vm.ChangedBytes(dir) }

func (s *source) Close() error {
	if l := s.launcher.Swap(nil); l != nil {
		return l.Close()
	}
	return nil
}
