//go:build linux

// Package pool is the scheduler. It decides which session gets which VM: it keeps
// some standing by, admits sessions within its limits, and uses no VM twice.
package pool

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"sync"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/openenvvm/openenvvm/internal/pool/checkpoint"
	"github.com/openenvvm/openenvvm/internal/pool/instance"
	"github.com/openenvvm/openenvvm/internal/pool/machine"
	"github.com/openenvvm/openenvvm/internal/pool/metrics"
	"github.com/openenvvm/openenvvm/internal/pool/pressure"
	"github.com/openenvvm/openenvvm/internal/pool/session"
)

// Config says how a pool behaves.
type Config struct {
	// Size is how many VMs stand by.
	Size int
	// Max bounds the sessions and the standby together. If zero, memory does.
	Max int

	QueueTimeout, IdleTimeout time.Duration
	session.Policy
	Checkpoints *checkpoint.Store

	// KeepFailed is how many failed episodes are kept.
	KeepFailed int
	// IDSuffix ends the id of each session.
	IDSuffix string

	// Output gets the guests' lines.
	Output func(session string, stderr bool, line string)
	Log    logrus.FieldLogger
}

// Pool is safe for concurrent use.
type Pool struct {
	Checkpoints *checkpoint.Store
	Metrics     *metrics.Metrics

	config        Config
	sessionConfig session.Config
	source        machine.Source
	info          machine.Info
	fleet         *instance.Fleet
	memory        *pressure.Guard
	shared        *session.Session

	life context.Context
	end  context.CancelCauseFunc
	// work counts the goroutines that start VMs and watch the host.
	work sync.WaitGroup

	// mu may be held while a session's or the fleet's mutex is taken, but never the other way round.
	mu       sync.Mutex
	phase    Phase
	sessions map[string]*session.Session
	// emptied is closed when a pool that is draining has no session left.
	emptied chan struct{}
	admission
	supply
}

// Phase is where a pool is in its life.
type Phase string

// The phases, in order.
const (
	Starting Phase = "starting"
	Serving  Phase = "serving"
	Draining Phase = "draining"
)

// New returns a pool whose sessions wait until Start. The caller closes it.
func New(source machine.Source, config Config) *Pool {
	p := &Pool{
		Checkpoints: config.Checkpoints, Metrics: metrics.New(), config: config, source: source, info: source.Info(),
		phase: Starting, sessions: map[string]*session.Session{}, emptied: make(chan struct{}),
	}
	p.life, p.end = context.WithCancelCause(context.Background())
	p.sessionConfig = session.Config{Policy: config.Policy, Scheduler: p, Source: source, Checkpoints: config.Checkpoints, Metrics: p.Metrics, Log: config.Log}
	p.fleet = instance.NewFleet(instance.Config{Source: source, KeepFailed: config.KeepFailed, Output: config.Output, Ended: p.forget, Metrics: p.Metrics, Log: config.Log})
	p.memory = pressure.NewGuard(holders{p}, source.FreeMemory, runtime.GOMAXPROCS(0))
	p.shared = session.New(&p.sessionConfig, session.Shared, string(session.Shared))
	p.shared.Lose(errors.New("it has had no request yet"))
	p.addGauges()
	p.measure()
	return p
}

// Start returns once the first VM stands by, which takes the snapshot if there is none.
func (p *Pool) Start(ctx context.Context) error {
	first, err := p.fleet.Start(ctx, p.source.First)
	if err != nil {
		return err
	}
	if err := first.Warm(ctx); err != nil {
		return err
	} else if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	p.mu.Lock()
	p.phase, p.starting = Serving, 1
	p.mu.Unlock()
	p.addToStandby(first)
	p.work.Go(p.maintain)
	p.work.Go(func() { p.memory.Run(p.life) })
	return nil
}

// maintain runs once a second. It checks the disk, works out the limit, and ends idle sessions.
func (p *Pool) maintain() {
	ticker := time.NewTicker(time.Second)
	defer ticker.Stop()
	for {
		select {
		case <-p.life.Done():
			return
		case <-ticker.C:
		}
		p.guardDisk()
		p.measure()
		for _, s := range p.Sessions() {
			s.LowerPriorityIfIdle()
			if s.IdleFor() > p.config.IdleTimeout {
				p.config.Log.WithField("session", s.ID).Infof("Ending the session, which has been idle for %v", p.config.IdleTimeout)
				p.Metrics.Expired.Inc()
				s.Close()
			}
		}
	}
}

func (p *Pool) stopAdmitting() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.phase = Draining
	p.balance()
}

// Drain refuses new sessions, and waits for the others to end or for ctx.
func (p *Pool) Drain(ctx context.Context) {
	p.stopAdmitting()
	select {
	case <-p.emptied:
	case <-ctx.Done():
	}
}

// Close ends every session. Their environments get their grace, until ctx ends.
func (p *Pool) Close(ctx context.Context) {
	p.stopAdmitting()
	for _, s := range append(p.Sessions(), p.shared) {
		s.CloseBecause(session.ErrStopping)
	}
	p.mu.Lock()
	p.end(session.ErrStopping)
	p.mu.Unlock()
	p.fleet.Close(ctx)
	p.work.Wait()
}

// NewSession returns a session that has an id, but no slot or VM until it is started. The caller closes it.
func (p *Pool) NewSession(kind session.Kind) *session.Session {
	return session.New(&p.sessionConfig, kind, strings.ToLower(rand.Text())+p.config.IDSuffix)
}

// Adopt gives a slot to a session whose own pool has gone. It has no VM until it is reset.
func (p *Pool) Adopt(ctx context.Context, id string) (*session.Session, error) {
	gone := errors.New("the pool that had the session has gone")
	s := session.New(&p.sessionConfig, session.ByURL, id)
	if err := p.Admit(ctx, s); err != nil {
		return nil, &session.LostError{Cause: fmt.Errorf("%w: %w", gone, err)}
	}
	s.Lose(gone)
	// Another request may have adopted it first.
	if s = p.Find(id); s == nil {
		return nil, session.ErrEnded
	}
	return s, nil
}

// Shared returns the session that serves every request which names none.
func (p *Pool) Shared() *session.Session { return p.shared }

// Find returns the session with an id, or nil.
func (p *Pool) Find(id string) *session.Session {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.sessions[id]
}
