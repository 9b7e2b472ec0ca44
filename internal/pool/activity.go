//go:build linux

package pool

import (
	"context"
	"sync"
	"time"
)

// activity is what a session is in the middle of. The session's lock guards it.
type activity struct {
	// holds keep the session from counting as idle.
	holds    int
	lastUsed time.Time
	// inFlight counts the requests that the server has not answered. quiet is
	// closed when that falls to zero.
	inFlight int
	quiet    chan struct{}
}

// hold keeps the session from expiring until the function is called.
func (s *Session) hold() (release func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.holds++
	return sync.OnceFunc(func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.holds--
		s.lastUsed = time.Now()
	})
}

func (s *Session) idleFor() time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.holds > 0 {
		return 0
	}
	return time.Since(s.lastUsed)
}

// beginRequest counts a request as in flight until the function is called.
func (s *Session) beginRequest() (answered func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.inFlight++; s.inFlight == 1 {
		s.quiet = make(chan struct{})
	}
	return sync.OnceFunc(func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.lastUsed = time.Now()
		if s.inFlight--; s.inFlight == 0 {
			close(s.quiet)
		}
	})
}

// awaitQuiet waits for the requests in flight. The caller has the turn, so no more begin.
func (s *Session) awaitQuiet(ctx context.Context) error {
	s.mu.Lock()
	inFlight, quiet := s.inFlight, s.quiet
	s.mu.Unlock()
	if inFlight == 0 {
		return nil
	}
	select {
	case <-quiet:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
