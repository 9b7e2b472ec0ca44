//go:build linux

package pool

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/openenvvm/openenvvm/internal/pool/metrics"
	"github.com/openenvvm/openenvvm/internal/pool/session"
)

// MaxQueue is how many sessions of one owner may wait for a slot. Later ones are refused at once.
const MaxQueue = 4096

// admission is the part of a pool that hands out slots: fairly between owners, and first come, first served within each.
type admission struct {
	accounts map[string]*account
	// issued counts the tickets, and served those that were admitted.
	issued, served uint64
	// preparing has the sessions that are waiting for their images, by ID.
	preparing map[string]*preparation
	// ofSockets has the sessions of sockets, by ID. A client learns the ID in the handshake, before the session has a slot.
	ofSockets map[string]*session.Session
	// countAtPeers is nil outside a cluster. unconfirmed has the sessions whose slots still depend on its answer.
	countAtPeers func(ctx context.Context, owner string) int
	unconfirmed  map[*session.Session]bool
	capacity
}

// purpose is what a ticket is for, in order of priority. Episodes that have begun come before new ones.
type purpose int

const (
	toResume purpose = iota
	toFork
	toStart
)

// ticket is a wait for one slot, or for all the slots of a fork. Those are given together, since forks that each held some could deadlock.
type ticket struct {
	sessions []*session.Session
	purpose  purpose
	admitted chan error

	account *account
	number  uint64
	// yields is set once free slots are no longer kept for the ticket. heedsPeers is set once confirm has taken its slots back.
	yields, heedsPeers bool
}

func newTicket(purpose purpose, sessions ...*session.Session) *ticket {
	return &ticket{sessions: sessions, purpose: purpose, admitted: make(chan error, 1)}
}

func (t *ticket) compare(other *ticket) int {
	return cmp.Or(cmp.Compare(t.purpose, other.purpose), cmp.Compare(t.number, other.number))
}

// Admit waits for the session's image, and then until it has a slot. A full pool gives a [*session.FullError].
func (p *Pool) Admit(ctx context.Context, s *session.Session) error {
	if needsImage(s) {
		if err := p.awaitImage(ctx, s); err != nil {
			return err
		}
	}
	return p.obtainWithin(ctx, newTicket(toStart, s), p.config.QueueTimeout)
}

func (p *Pool) obtainWithin(ctx context.Context, t *ticket, patience time.Duration) error {
	deadline := time.Now().Add(patience)
	return p.obtain(ctx, t, func(mayWait bool) error {
		if left := time.Until(deadline); mayWait && left > 0 {
			select {
			case err := <-t.admitted:
				return err
			case <-ctx.Done():
			case <-time.After(left):
			}
		}
		return p.withdraw(ctx, t)
	})
}

// obtain queues a ticket until it has slots that confirm lets it keep. wait must return the ticket's answer, or else withdraw it.
func (p *Pool) obtain(ctx context.Context, t *ticket, wait func(mayWait bool) error) error {
	for {
		if err := wait(p.enqueue(t)); err != nil || p.confirm(ctx, t) {
			return err
		} else if ctx.Err() != nil {
			return context.Cause(ctx)
		}
	}
}

// withdraw removes a ticket from the queue. If the ticket was answered meanwhile, it returns that answer.
func (p *Pool) withdraw(ctx context.Context, t *ticket) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !t.leaveQueue() {
		return <-t.admitted
	}
	if t.purpose == toFork {
		// Stop keeping slots for this owner's other forks, or a stream of forks that never fit would keep those slots idle forever.
		for _, other := range t.account.queue {
			other.yields = other.purpose == toFork
		}
		defer p.balance()
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return p.refusal(t.account, len(t.sessions))
}

func (t *ticket) leaveQueue() (wasThere bool) {
	at := slices.Index(t.account.queue, t)
	if at >= 0 {
		t.account.queue = slices.Delete(t.account.queue, at, at+1)
	}
	return at >= 0
}

// enqueue adds a ticket to its owner's queue. A ticket that is queued again gets its old place.
func (p *Pool) enqueue(t *ticket) (mayWait bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if t.account == nil {
		p.issued++
		t.account, t.number = p.accountOf(t.sessions[0].Owner()), p.issued
	}
	if p.sessions[t.sessions[0].ID] != nil {
		t.admitted <- nil
		return false
	}
	at, _ := slices.BinarySearchFunc(t.account.queue, t, (*ticket).compare)
	t.account.queue = slices.Insert(t.account.queue, at, t)
	p.balance()
	return len(t.account.queue) <= MaxQueue
}

// TryAdmit gives the session a slot if one is free now, and reports whether it did. A session that must first fetch
// its image gets no slot yet: the result then says whether one is likely to be left for it.
func (p *Pool) TryAdmit(s *session.Session) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.phase != Serving || p.room(p.accountOf(s.Owner())) < 1 || p.nextTicket() != nil {
		return false
	} else if needsImage(s) {
		if p.freeSlots() <= len(p.preparing) {
			return false
		}
		_, err := p.beginPreparing(s)
		return err == nil
	}
	return p.freeSlots() > 0 && p.giveSlot(s) == nil
}

func (p *Pool) freeSlots() int {
	if p.lack() != nil {
		return 0
	}
	return max(p.limit-len(p.sessions), 0)
}

// Reserve implements [session.Scheduler].
func (t *variant) Reserve(ctx context.Context, owner string, count int, isPlain bool) ([]*session.Session, error) {
	children, patience, err := t.newChildren(owner, count, isPlain)
	if err == nil {
		err = t.obtainWithin(ctx, newTicket(toFork, children...), patience)
	}
	if err == nil {
		return children, nil
	}
	for _, child := range children {
		child.Close()
	}
	if errors.As(err, new(*session.FullError)) {
		err = noRoomFor(count, err)
	}
	return nil, err
}

// newChildren creates a fork's sessions, and says how long they may wait. They may wait only for other
// owners' slots, since their owner's may be held by parents that are waiting too.
func (t *variant) newChildren(owner string, count int, isPlain bool) (children []*session.Session, patience time.Duration, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	a := t.accountOf(owner)
	if t.phase == Draining {
		return nil, 0, session.ErrStopping
	} else if count > min(t.room(a), t.limit-a.slots) {
		return nil, 0, t.refusal(a, count)
	} else if a.slots < len(t.sessions) {
		patience = t.config.QueueTimeout
	}
	for range count {
		children = append(children, t.newSession(owner, session.ByURL, t.newID(owner, isPlain)))
	}
	return children, patience, nil
}

func noRoomFor(count int, full error) error {
	return fmt.Errorf("there is no room for %d more: %w", count, full)
}

func (p *Pool) full(shortage error) error {
	p.Metrics.Fail(metrics.Capacity)
	return &session.FullError{Active: len(p.sessions), Max: p.limit, Shortage: shortage}
}

// admitQueued gives the free slots to the tickets that are next in turn.
func (p *Pool) admitQueued() {
	if p.phase == Draining {
		for _, waiting := range p.preparing {
			waiting.refuse(session.ErrStopping)
		}
		// Keep resumes queued, so that a paused episode can finish during a drain.
		for _, a := range p.accounts {
			a.queue = slices.DeleteFunc(a.queue, func(t *ticket) bool {
				if t.purpose == toResume && !p.closing {
					return false
				}
				t.admitted <- session.ErrStopping
				return true
			})
		}
	}
	for next := p.nextTicket(); next != nil && len(next.sessions) <= p.freeSlots(); next = p.nextTicket() {
		next.leaveQueue()
		var err error
		for _, s := range next.sessions {
			err = cmp.Or(err, p.giveSlot(s))
		}
		next.admitted <- err
	}
}

// giveSlot gives s a slot. It refuses a session that was closed while it waited, since nothing would release that slot.
func (p *Pool) giveSlot(s *session.Session) error {
	if p.sessions[s.ID] != nil {
		return nil
	}
	if !s.Admitted() {
		return session.ErrEnded
	}
	delete(p.preparing, s.ID)
	p.sessions[s.ID] = s
	if p.asleep[s.ID] == nil && !p.unconfirmed[s] {
		p.Metrics.Started.WithLabelValues(string(s.Kind)).Inc()
	}
	delete(p.asleep, s.ID)
	a := p.accountOf(s.Owner())
	p.served++
	a.slots, a.lastServed = a.slots+1, p.served
	if p.countAtPeers != nil && p.config.Tokens.MaxSessions(a.owner) > 0 {
		p.unconfirmed[s] = true
	}
	return nil
}

func (p *Pool) freeSlot(s *session.Session) (hadOne bool) {
	if hadOne = p.sessions[s.ID] == s; hadOne {
		delete(p.sessions, s.ID)
		p.accountOf(s.Owner()).slots--
	}
	return hadOne
}

// Release frees a session's slot, if it has one.
func (t *variant) Release(s *session.Session) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.users, s)
	delete(t.preparing, s.ID)
	delete(t.ofSockets, s.ID)
	delete(t.unconfirmed, s)
	if t.freeSlot(s) || t.asleep[s.ID] == s {
		delete(t.asleep, s.ID)
		t.balance()
	}
}
