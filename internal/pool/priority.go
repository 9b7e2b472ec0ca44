//go:build linux

package pool

import (
	"time"
)

// An idle server still wakes many times a second, and under emulation a few
// dozen of them would take every CPU from the VMs that clients are waiting for.
// So a VM with no request runs only when nothing else wants to.
const restAfter = 500 * time.Millisecond

// rest lowers the priority of the session's VM, if nothing is being asked of it.
func (s *Session) rest() {
	select {
	case s.turn <- struct{}{}:
		defer func() { <-s.turn }()
	default:
		return
	}
	s.mu.Lock()
	idle := s.inFlight == 0 && s.tasks.Load() == 0 && time.Since(s.lastUsed) > restAfter
	s.mu.Unlock()
	if g := s.guest; idle && g != nil && !g.resting {
		g.resting = true
		g.vm.Yield(true)
	}
}

// wake undoes rest.
func (g *instance) wake() {
	if g != nil && g.resting {
		g.resting = false
		g.vm.Yield(false)
	}
}
