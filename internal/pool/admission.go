//go:build linux

package pool

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/openenvvm/openenvvm/internal/pool/pressure"
)

// MaxQueue is how many sessions may wait for a place. Later ones are refused at once.
const MaxQueue = 4096

// descriptorsPerVM allows for a VM, its client and a few connections out.
const descriptorsPerVM = 16

// FullError refuses a session because every place is taken.
type FullError struct {
	Active, Max int
	// Shortage, if not nil, is what the host lacks for another.
	Shortage error
}

func (e *FullError) Unwrap() error { return e.Shortage }

func (e *FullError) Error() string {
	if e.Shortage != nil {
		return fmt.Sprintf("Server at capacity with %d sessions: %v", e.Active, e.Shortage)
	}
	return fmt.Sprintf("Server at capacity: %d/%d sessions active. Cannot accept new connections.", e.Active, e.Max)
}

// admission is the part of a pool that hands out places, first come first served.
type admission struct {
	limit    int
	shortage error
	refusing bool
	queue    []*ticket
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
	if p.sessions[s.ID] == s {
		p.mu.Unlock()
		return nil
	}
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
	return p.full(p.lack())
}

// TakePlace gives the session a place if one is free now, and reports whether it did. Start then waits for none.
func (s *Session) TakePlace() bool {
	p := s.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	free := p.phase == Serving && p.freePlaces() > 0
	if free {
		p.place(s)
	}
	return free
}

// lack returns what the host has too little of for another session. A pool with none always tries one.
func (p *Pool) lack() error {
	if p.shortage == nil && len(p.sessions) > 0 {
		return p.memory.Shortage()
	}
	return p.shortage
}

func (p *Pool) freePlaces() int {
	if p.lack() != nil {
		return 0
	}
	return max(p.limit-len(p.sessions), 0)
}

// reserve returns count new sessions that have places, if there are that many
// now. It does not queue, since forks that each held some places could wait for ever.
func (p *Pool) reserve(count int) (sessions []*Session, err error) {
	defer p.trimStandby()
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.phase == Draining {
		return nil, ErrStopping
	} else if count > p.freePlaces() {
		return nil, fmt.Errorf("there is no room for %d more: %w", count, p.full(p.lack()))
	}
	for i := range count {
		sessions = append(sessions, p.NewSession(ByURL))
		p.place(sessions[i])
	}
	return sessions, nil
}

func (p *Pool) full(shortage error) error {
	p.metrics.fail(causeCapacity)
	return &FullError{Active: len(p.sessions), Max: p.limit, Shortage: shortage}
}

// callQueue gives the free places to those who have waited longest.
func (p *Pool) callQueue() {
	for len(p.queue) > 0 && (p.phase == Draining || p.freePlaces() > 0) {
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
	if p.sessions[s.ID] != nil {
		return
	}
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
		private := guest.vm.MemoryUse()
		used += private
		if guest.taken.Load() {
			inSessions, sessions = inSessions+private, sessions+1
		}
	}
	p.memory.SetUsed(used)
	available := p.memory.Look()
	guestBytes := p.info.GuestBytes
	_, descriptors := p.source.Descriptors()
	shortage := p.findShortage()

	p.mu.Lock()
	defer p.mu.Unlock()
	// Episodes grow, so the mean gets a margin, and a high one is forgotten slowly.
	p.typicalBytes = max(pressure.LeastVMBytes, inSessions/max(sessions, 1)*5/4, p.typicalBytes*199/200)
	if p.info.Cold {
		p.typicalBytes = max(p.typicalBytes, guestBytes) // they share nothing
	}
	p.usedBytes = used
	if p.limit = p.config.Max; p.limit == 0 {
		// One guest's worth is kept back for the snapshot's pages, which all share.
		p.limit = int(((available+used)/10*9 - guestBytes) / p.typicalBytes)
	}
	p.limit = max(1, min(p.limit, descriptors/descriptorsPerVM))
	p.shortage = shortage
	lack := p.lack()
	if lack != nil && !p.refusing {
		p.config.Log.Warnf("Refusing new sessions, as %v", lack)
	}
	p.refusing = lack != nil
	p.resting = false
	p.balance()
}
