//go:build linux

package pool

import (
	"context"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/openenvvm/openenvvm/internal/memory"
)

// MaxQueue is how many sessions may wait for a place. Later ones are refused at once.
const MaxQueue = 4096

const (
	// leastVMBytes is what a VM is taken to need until some have been measured.
	leastVMBytes = 48 << 20
	// descriptorsPerVM allows for a VM, its client and a few connections out.
	descriptorsPerVM = 16
)

// FullError refuses a session because every place is taken.
type FullError struct{ Active, Max int }

func (e *FullError) Error() string {
	return fmt.Sprintf("Server at capacity: %d/%d sessions active. Cannot accept new connections.", e.Active, e.Max)
}

// admission is the part of a pool that hands out places, first come first served.
type admission struct {
	limit int
	queue []*ticket
	// typicalBytes is what one more VM is expected to take, and usedBytes what all do.
	typicalBytes, usedBytes int64
}

type ticket struct {
	session *Session
	called  chan error
}

// admit waits for a place, and puts the session in it.
func (p *Pool) admit(ctx context.Context, s *Session) error {
	t := &ticket{session: s, called: make(chan error, 1)}
	p.mu.Lock()
	p.queue = append(p.queue, t)
	p.balance()
	patience := p.config.QueueTimeout
	if len(p.queue) > MaxQueue {
		patience = 0
	}
	p.mu.Unlock()

	select {
	case err := <-t.called:
		return err
	case <-ctx.Done():
	case <-time.After(patience):
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	at := slices.Index(p.queue, t)
	if at < 0 {
		return <-t.called
	}
	p.queue = slices.Delete(p.queue, at, at+1)
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return p.full()
}

// reserve returns count new sessions that have places, if there are that many
// now. It does not queue, since forks that each held some places could wait for ever.
func (p *Pool) reserve(count int) (sessions []*Session, err error) {
	defer p.trimStandby()
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.phase == Draining {
		return nil, ErrStopping
	} else if count > p.limit-len(p.sessions) {
		return nil, fmt.Errorf("there is no room for %d more: %w", count, p.full())
	}
	for i := range count {
		sessions = append(sessions, p.NewSession(ByURL))
		p.place(sessions[i])
	}
	return sessions, nil
}

func (p *Pool) full() error {
	p.metrics.fail(causeCapacity)
	return &FullError{Active: len(p.sessions), Max: p.limit}
}

// callQueue gives the free places to those who have waited longest.
func (p *Pool) callQueue() {
	for len(p.queue) > 0 && (p.phase == Draining || len(p.sessions) < p.limit) {
		next := p.queue[0]
		p.queue = slices.Delete(p.queue, 0, 1)
		if p.phase == Draining {
			next.called <- ErrStopping
			continue
		}
		p.place(next.session)
		next.called <- nil
	}
}

func (p *Pool) place(s *Session) {
	p.sessions[s.ID] = s
	p.metrics.started.WithLabelValues(string(s.Kind)).Inc()
}

// release frees a session's place, if it has one.
func (p *Pool) release(s *Session) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.sessions, s.ID)
	p.balance()
}

// measure sets the limit from the memory that VMs really use.
func (p *Pool) measure() {
	var used, inSessions, sessions int64
	for _, guest := range p.instances() {
		private := memory.Private(guest.vm.PID())
		used += private
		if guest.taken.Load() {
			inSessions, sessions = inSessions+private, sessions+1
		}
	}
	available := memory.Available()
	guestBytes := int64(p.launcher.Bundle.Machine.MemoryMiB) << 20

	p.mu.Lock()
	defer p.mu.Unlock()
	// Episodes grow, so the mean gets a margin, and a high one is forgotten slowly.
	p.typicalBytes = max(leastVMBytes, inSessions/max(sessions, 1)*5/4, p.typicalBytes*199/200)
	if p.launcher.Cold() {
		p.typicalBytes = max(p.typicalBytes, guestBytes) // they share nothing
	}
	p.usedBytes = used
	if p.limit = p.config.Max; p.limit == 0 {
		// One guest's worth is kept back for the snapshot's pages, which all share.
		budget := (available+used)/10*9 - guestBytes
		p.limit = max(1, min(int(budget/p.typicalBytes), descriptorLimit()/descriptorsPerVM))
	}
	p.resting = false
	p.balance()
}

func descriptorLimit() int {
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) // it cannot fail for this resource
	return int(min(limit.Cur, 1<<30))
}
