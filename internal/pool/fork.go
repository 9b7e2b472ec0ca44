//go:build linux

package pool

import (
	"context"
	"errors"
	"os"
	"runtime"

	"golang.org/x/sync/errgroup"

	"github.com/openenvvm/openenvvm/internal/pool/checkpoint"
	"github.com/openenvvm/openenvvm/internal/pool/machine"
	"github.com/openenvvm/openenvvm/internal/pool/pressure"
)

// ErrCold refuses to copy a VM that was not restored, and so has no snapshot to differ from.
var ErrCold = errors.New("a pool started with --cold cannot fork or checkpoint; start it without")

// Fork returns count sessions that each carry on this one's episode, or none.
// With reseed, even generators that were seeded on purpose go their own ways.
func (s *Session) Fork(ctx context.Context, count int, reseed bool) (children []*Session, err error) {
	p := s.pool
	if children, err = p.reserve(count); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			for _, child := range children {
				child.Close()
			}
			children = nil
		}
	}()
	for _, child := range children {
		defer child.hold()()
	}
	dir, err := p.source.TempDir()
	if err != nil {
		return children, err
	}
	defer os.RemoveAll(dir)
	release := func() {}
	defer func() { release() }()
	err = s.capture(ctx, dir, func(parent machine.Machine) error {
		charged, err := p.charge(count, parent.MemoryUse())
		if err != nil {
			return err
		}
		release = charged
		return parent.CheckRoom(count)
	})
	if err != nil {
		return children, err
	}
	starts, ctx := errgroup.WithContext(ctx)
	starts.SetLimit(runtime.GOMAXPROCS(0))
	for _, child := range children {
		starts.Go(func() error { return child.startFrom(ctx, dir, reseed) })
	}
	if err := starts.Wait(); err != nil {
		return children, err
	}
	s.log.Debugf("Forked into %d", count)
	return children, nil
}

// Checkpoint saves the episode as it is now.
func (s *Session) Checkpoint(ctx context.Context, label string) (checkpoint.Checkpoint, error) {
	return s.pool.Checkpoints.Add(s.ID, label, func(dir string) error {
		return s.capture(ctx, dir, func(guest machine.Machine) error { return guest.CheckRoom(0) })
	})
}

// Resume is Start, for a session that carries on the episode in a checkpoint.
func (s *Session) Resume(ctx context.Context, id string, reseed bool) error {
	defer s.hold()()
	// A checkpoint that will not do is refused before any wait for a place.
	if err := s.pool.Checkpoints.Use(id, func(string) error { return nil }); err != nil {
		return err
	}
	if err := s.pool.admit(ctx, s); err != nil {
		return err
	}
	s.pool.trimStandby()
	return s.pool.Checkpoints.Use(id, func(dir string) error {
		changed, err := s.pool.source.ChangedBytes(dir)
		if err != nil {
			return err
		}
		release, err := s.pool.charge(1, pressure.LeastVMBytes+changed)
		if err != nil {
			return err
		}
		defer release()
		return s.startFrom(ctx, dir, reseed)
	})
}
