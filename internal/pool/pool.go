//go:build linux

// Package pool is the scheduler. It decides which session gets which VM: it keeps
// some standing by, admits sessions within its limits, and uses no VM twice.
package pool

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"sync"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/openenvvm/openenvvm/internal/launch"
	"github.com/openenvvm/openenvvm/internal/pool/checkpoint"
	"github.com/openenvvm/openenvvm/internal/pool/instance"
	"github.com/openenvvm/openenvvm/internal/pool/machine"
	"github.com/openenvvm/openenvvm/internal/pool/metrics"
	"github.com/openenvvm/openenvvm/internal/pool/pressure"
	"github.com/openenvvm/openenvvm/internal/pool/session"
	"github.com/openenvvm/openenvvm/internal/vm"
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

	config    Config
	catalogue machine.Catalogue
	info      machine.Info
	fleet     *instance.Fleet
	memory    *pressure.Guard

	life context.Context
	end  context.CancelCauseFunc
	// work counts the goroutines that start VMs and watch the host.
	work sync.WaitGroup

	// mu may be held while a session's or the fleet's mutex is taken, but never the other way round.
	mu    sync.Mutex
	phase Phase
	// only is the template of a pool that has one package, and otherwise nil. [Pool.Replace] changes it.
	only     *template
	sessions map[string]*session.Session
	// templates are those that are in use, by their sources' keys.
	templates map[string]*template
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
func New(catalogue machine.Catalogue, config Config) *Pool {
	p := &Pool{
		Checkpoints: config.Checkpoints, Metrics: metrics.New(), config: config, catalogue: catalogue, info: catalogue.Info(),
		phase: Starting, sessions: map[string]*session.Session{}, templates: map[string]*template{}, emptied: make(chan struct{}),
	}
	p.life, p.end = context.WithCancelCause(context.Background())
	p.fleet = instance.NewFleet(instance.Config{KeepFailed: config.KeepFailed, Output: config.Output, Metrics: p.Metrics, Log: config.Log})
	p.memory = pressure.NewGuard(holders{p}, catalogue.FreeMemory, runtime.GOMAXPROCS(0))
	if source := catalogue.Default(); source != nil {
		p.addTemplate(source).makeOnly()
	}
	p.addGauges()
	p.measure()
	return p
}

// Start returns once the pool serves. With one package that is when the first VM stands by, which takes the snapshot if there is none.
func (p *Pool) Start(ctx context.Context) error {
	if p.only == nil {
		p.mu.Lock()
		p.phase = Serving
		p.balance()
		p.mu.Unlock()
	} else if err := p.startFirst(ctx); err != nil {
		return err
	}
	p.work.Go(p.maintain)
	p.work.Go(func() { p.memory.Run(p.life) })
	return nil
}

func (p *Pool) startFirst(ctx context.Context) error {
	first, err := p.only.start(ctx, p.only.origin.Source.First)
	if err != nil {
		return err
	}
	if err := first.Warm(ctx); err != nil {
		return err
	} else if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	p.mu.Lock()
	p.phase, p.only.warm = Serving, true
	s := p.beginStart(p.only)
	p.mu.Unlock()
	s.addToStandby(first)
	return nil
}

// maintain runs once a second. It checks the disk, works out the limit, and ends what is idle.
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
		p.closeIdleTemplates()
		p.dropStaleResets()
		for _, s := range p.unsortedSessions() {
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
	for _, s := range p.withShared() {
		s.CloseBecause(session.ErrStopping)
	}
	p.mu.Lock()
	p.end(session.ErrStopping)
	p.mu.Unlock()
	p.fleet.Close(ctx)
	p.work.Wait()
	p.closeTemplates(func(*template) bool { return true })
}

// withShared returns the sessions, and the one that has no slot.
func (p *Pool) withShared() []*session.Session {
	shared := p.onlyShared()
	if shared == nil {
		return p.Sessions()
	}
	return append(p.Sessions(), shared)
}

// NewSession returns a session that has an id, but no slot or VM until it is started. The caller closes it.
func (p *Pool) NewSession(kind session.Kind, request launch.Request) (s *session.Session, err error) {
	err = p.withTemplate(request, func(t *template) { s = t.newSession(kind, t.newID()) })
	return s, err
}

// Adopt gives a slot to a session whose own pool has gone. It has no VM until it is reset.
func (p *Pool) Adopt(ctx context.Context, id string) (*session.Session, error) {
	gone := errors.New("the pool that had the session has gone")
	if !p.HasOnePackage() || strings.HasPrefix(id, requestMark) {
		return nil, &session.LostError{Cause: gone, Final: true} // what it had asked for has gone too
	}
	p.mu.Lock()
	s := p.only.newSession(session.ByURL, id)
	p.mu.Unlock()
	if err := p.Admit(ctx, s); err != nil {
		s.Close()
		return nil, &session.LostError{Cause: fmt.Errorf("%w: %w", gone, err)}
	}
	s.Lose(gone)
	// Another request may have adopted it first.
	found := p.Find(id)
	if found != s {
		s.Close()
	}
	if found == nil {
		return nil, session.ErrEnded
	}
	return found, nil
}

var errUnused = errors.New("it has had no request yet")

// Shared returns the session that serves every request to a package which names none.
// In a pool of many packages it takes a slot, and ends when it is idle.
func (p *Pool) Shared(ctx context.Context, request launch.Request) (s *session.Session, err error) {
	var prepare *sync.Once
	var refusal error
	err = p.withTemplate(request, func(t *template) {
		if t.info.NoServer {
			refusal = vm.ErrNoServer
		} else if t != p.only && (t.shared == nil || t.shared.Life().Err() != nil) {
			t.shared, t.prepareShared = t.newSession(session.Shared, t.newID()), &sync.Once{}
		}
		s, prepare = t.shared, t.prepareShared
	})
	if err = cmp.Or(err, refusal); err != nil || prepare == nil {
		return s, err
	}
	if err := p.Admit(ctx, s); err != nil {
		prepare.Do(s.Close)
		return nil, err
	}
	prepare.Do(func() { s.Lose(errUnused) })
	return s, nil
}

// Find returns the session with an id, or nil.
func (p *Pool) Find(id string) *session.Session {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.sessions[id]
}
