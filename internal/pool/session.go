//go:build linux

package pool

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/openenvvm/openenvvm/internal/openenv"
)

// Kind is how a session was made, which decides what ends it.
type Kind string

// A socket's session ends with its socket. The others end when told to, or when idle.
const (
	BySocket Kind = "socket"
	ByMCP    Kind = "mcp"
	ByURL    Kind = "url"
	shared   Kind = "shared"
)

// ErrEnded is the answer of a session that has been closed.
var ErrEnded = errors.New("the session has ended")

// Session is one client's use of the pool. It has one VM at a time.
type Session struct {
	ID   string
	Kind Kind

	pool    *Pool
	log     logrus.FieldLogger
	created time.Time
	life    context.Context
	end     context.CancelCauseFunc
	// turn is held to use the VM's connections or to replace the VM, so that
	// requests keep their order. The fields below change only under both locks.
	turn chan struct{}
	// adopted marks a session whose own pool has gone.
	adopted bool
	// tasks counts what operators are running in the VM.
	tasks atomic.Int32

	mu      sync.Mutex
	guest   *instance
	client  *Attachment
	episode episode
	activity
}

// episode is what a session has been through.
type episode struct{ Resets, Steps int }

// NewSession returns a session that has an id, but no place or VM until Start.
// The caller closes it.
func (p *Pool) NewSession(kind Kind) *Session {
	return p.newSession(kind, strings.ToLower(rand.Text())+p.config.IDSuffix)
}

func (p *Pool) newSession(kind Kind, id string) *Session {
	s := &Session{ID: id, Kind: kind, pool: p, created: time.Now(), turn: make(chan struct{}, 1)}
	s.log = p.config.Log.WithField("session", s.ID)
	s.life, s.end = context.WithCancelCause(context.Background())
	s.lastUsed = s.created
	return s
}

// Adopt gives a place to a session whose own pool has gone. It has no VM until it is reset.
func (p *Pool) Adopt(ctx context.Context, id string) (*Session, error) {
	s := p.newSession(ByURL, id)
	s.adopted = true
	if err := p.admit(ctx, s); err != nil {
		return nil, &LostError{fmt.Errorf("the pool that had the session has gone: %w", err)}
	}
	// Another request may have adopted it first.
	if s = p.Find(id); s == nil {
		return nil, ErrEnded
	}
	return s, nil
}

// Start waits for a place and a VM. A full pool gives a [*FullError].
func (s *Session) Start(ctx context.Context) error {
	ctx, release, err := s.takeTurn(ctx)
	if err != nil {
		return err
	}
	defer release()
	defer s.hold()()
	if err := s.pool.admit(ctx, s); err != nil {
		return err
	}
	guest, err := s.pool.take(ctx)
	if err != nil {
		return err
	}
	s.install(guest)
	s.log.Debugf("Started after %v", time.Since(s.created).Round(time.Millisecond/10))
	return nil
}

// Close ends the session, and frees its place at once. Its VM goes a moment later.
func (s *Session) Close() { s.closeBecause(ErrEnded) }

func (s *Session) closeBecause(cause error) {
	s.end(cause)
	s.turn <- struct{}{}
	defer func() { <-s.turn }()
	if s.guest != nil {
		s.log.Debugf("Ended after %d resets and %d steps", s.episode.Resets, s.episode.Steps)
	}
	s.install(nil)
	s.pool.release(s)
}

// takeTurn returns a context that also ends with the session.
func (s *Session) takeTurn(ctx context.Context) (_ context.Context, release func(), _ error) {
	select {
	case s.turn <- struct{}{}:
	case <-ctx.Done():
		return nil, nil, context.Cause(ctx)
	}
	if s.life.Err() != nil {
		<-s.turn
		return nil, nil, context.Cause(s.life)
	}
	s.guest.wake()
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(s.life, func() { cancel(context.Cause(s.life)) })
	return ctx, func() {
		stop()
		cancel(nil)
		<-s.turn
	}, nil
}

// install makes guest the session's VM, and retires the one before.
func (s *Session) install(guest *instance) {
	if guest != nil {
		guest.owner.Store(&s.ID)
	}
	s.mu.Lock()
	old := s.guest
	s.guest = guest
	s.mu.Unlock()
	if old != nil {
		old.retire()
	}
}

// failure says why the episode cannot go on, if it cannot.
func (s *Session) failure() error {
	if s.guest == nil && s.adopted {
		return errors.New("the pool that had the session has gone")
	} else if s.guest == nil {
		return errors.New("the session has no VM")
	}
	if cause := context.Cause(s.guest.vm.Life()); cause != nil {
		return cause
	}
	if l := s.guest.link; l != nil && l.used() && !isClosure(l.failure()) {
		return l.failure()
	}
	return nil
}

// LostError is the answer to a request whose episode is gone.
type LostError struct{ Cause error }

func (e *LostError) Error() string {
	return fmt.Sprintf("this episode is lost, and a reset will start another on a new VM: %v", e.Cause)
}

func (e *LostError) Unwrap() error { return e.Cause }

// beforeReset counts a reset, and moves to a new VM if this one will not do for it.
func (s *Session) beforeReset(ctx context.Context) error {
	if s.failure() != nil || s.pool.config.FreshOnReset && s.episode.Resets > 0 {
		if err := s.move(ctx); err != nil {
			return err
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.episode.Resets++
	return nil
}

// move replaces the VM with a fresh one, connected as the old one was.
func (s *Session) move(ctx context.Context) error {
	if err := s.awaitQuiet(ctx); err != nil {
		return err
	}
	// In a drain the old VM's episode is over, so this is the place to stop.
	if s.Kind != shared && s.pool.Phase() == Draining {
		return ErrStopping
	}
	guest, err := s.pool.take(ctx)
	if err != nil {
		return err
	}
	guest.owner.Store(&s.ID)
	if s.guest != nil && s.guest.toolsID != "" {
		err = guest.openTools(ctx, nil, openenv.RPCBody(openenv.MethodCreate, openenv.Object{}))
	} else if s.attached() == nil {
		guest.dropSpareLink(ctx)
	}
	if client := s.attached(); err == nil && client != nil {
		err = guest.connect(ctx, client)
	}
	if err != nil {
		guest.retire()
		return err
	}
	s.install(guest)
	s.log.Debug("Moved to a new VM")
	return nil
}
