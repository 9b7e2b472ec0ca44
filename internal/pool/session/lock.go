//go:build linux

package session

import (
	"context"

	"github.com/openenvvm/openenvvm/internal/pool/upstream"
)

// lock is the session lock. It is held to send a request, to connect to the VM,
// to capture it or to replace it, so that these keep their order. Only a capture
// waits for the server while it has the lock, and it gives way to urgent callers.
type lock struct {
	held chan struct{}
	// handover passes the lock from a capture that waits to a caller that is urgent.
	handover chan struct{}
}

// urgency says whether a caller goes ahead of a capture that waits for a step.
// Those that can rescue a session from a step that hangs do.
type urgency bool

const inTurn, urgent urgency = false, true

func newLock() lock { return lock{held: make(chan struct{}, 1), handover: make(chan struct{})} }

func (l lock) acquire(ctx context.Context, u urgency) error {
	handover := l.handover
	if u == inTurn {
		handover = nil
	}
	select {
	case l.held <- struct{}{}:
	case <-handover:
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	return nil
}

func (l lock) release() { <-l.held }

// withLock calls f under the session lock, with a context that also ends with the session. f meets no VM that was reset ahead.
func (s *Session) withLock(ctx context.Context, u urgency, f func(context.Context) error) error {
	return s.withLockAndAnyVM(ctx, u, func(ctx context.Context) error {
		if err := s.fitVM(ctx, upstream.NoReset); err != nil {
			return err
		}
		return f(ctx)
	})
}

// withLockAndAnyVM leaves it to f to call fitVM.
func (s *Session) withLockAndAnyVM(ctx context.Context, u urgency, f func(context.Context) error) error {
	ctx, cancel := s.whileOpen(ctx)
	defer cancel()
	// Others can learn a session's id before it has a VM.
	select {
	case <-s.started:
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	if err := s.lock.acquire(ctx, u); err != nil {
		return err
	}
	defer s.lock.release()
	return s.whileLocked(func() error { return f(ctx) })
}

func (s *Session) whileLocked(f func() error) error {
	if cause := context.Cause(s.life); cause != nil {
		return cause
	}
	return s.contain(func() error {
		if vm, err := s.live(); err == nil {
			vm.SetLowPriority(false)
		}
		return f()
	})
}

// lockWhenQuiet returns with the lock, and with no request in flight. It holds
// the lock while it waits, or a stream of steps could keep it waiting for ever.
func (s *Session) lockWhenQuiet(ctx context.Context) error {
	for held := false; ; {
		if !held {
			if err := s.lock.acquire(ctx, inTurn); err != nil {
				return err
			}
		}
		inFlight := s.requests()
		if len(inFlight) == 0 {
			return nil
		}
		select {
		case <-inFlight[0].finished.Done():
			held = true
		case s.lock.handover <- struct{}{}:
			held = false
		case <-ctx.Done():
			s.lock.release()
			return context.Cause(ctx)
		}
	}
}
