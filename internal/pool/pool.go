//go:build linux

// Package pool is the scheduler. It keeps standby VMs, admits sessions within its limits, and gives each session a VM that no other has used.
package pool

import (
	"context"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/openenvvm/openenvvm/internal/launch"
	"github.com/openenvvm/openenvvm/internal/pool/checkpoint"
	"github.com/openenvvm/openenvvm/internal/pool/episode"
	"github.com/openenvvm/openenvvm/internal/pool/instance"
	"github.com/openenvvm/openenvvm/internal/pool/machine"
	"github.com/openenvvm/openenvvm/internal/pool/metrics"
	"github.com/openenvvm/openenvvm/internal/pool/paused"
	"github.com/openenvvm/openenvvm/internal/pool/pressure"
	"github.com/openenvvm/openenvvm/internal/pool/session"
	"github.com/openenvvm/openenvvm/internal/pool/tokens"
)

// Config says how a pool behaves.
type Config struct {
	// Size is how many VMs stand by.
	Size int
	// Max bounds the sessions and the standby together. If zero, memory does.
	Max int
	// Tokens, if not nil, may bound each owner's sessions.
	Tokens *tokens.List

	QueueTimeout, IdleTimeout time.Duration
	episode.Policy
	Checkpoints *checkpoint.Store
	Paused      paused.Config
	// PauseAfter, if not zero, is how long a session may be idle before it is paused.
	PauseAfter time.Duration

	// KeepFailed is how many failed episodes are kept.
	KeepFailed int
	// IDSuffix ends the id of each session.
	IDSuffix string

	// Output gets the guests' lines.
	Output func(session string, stderr bool, line string)
	Log    logrus.FieldLogger
}

// Pool runs sessions on VMs. It is safe for concurrent use.
type Pool struct {
	Checkpoints *checkpoint.Store
	Metrics     *metrics.Metrics

	config    Config
	catalogue machine.Catalogue
	info      machine.Info
	fleet     *instance.Fleet
	memory    *pressure.Guard
	// booting counts the guests that are booting.
	booting atomic.Int64
	leases  leases

	life context.Context
	end  context.CancelCauseFunc
	// work counts the goroutines that start VMs and watch the host.
	work sync.WaitGroup

	// mu may be held while a session's or the fleet's mutex is taken, but never the other way round.
	mu    sync.Mutex
	phase Phase
	// standard is the default package's variant with no per-session settings. It is nil in a pool with no default package.
	standard *variant
	// blank fills the standby of a pool that has images and no default package.
	blank    *variant
	sessions map[string]*session.Session
	// variants are those that are in use, by their sources' keys.
	variants map[string]*variant
	// emptied is closed when a pool that is draining has no session left.
	emptied chan struct{}
	admission
	graders
	pausing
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
func New(catalogue machine.Catalogue, config Config) (*Pool, error) {
	p := &Pool{
		Checkpoints: config.Checkpoints, Metrics: metrics.New(), config: config, catalogue: catalogue, info: catalogue.Info(),
		phase: Starting, sessions: map[string]*session.Session{}, variants: map[string]*variant{}, emptied: make(chan struct{}),
	}
	p.graded, p.running = map[*session.Session]*session.Session{}, map[*session.Session]bool{}
	p.accounts, p.preparing, p.unconfirmed = map[string]*account{}, map[string]*preparation{}, map[*session.Session]bool{}
	p.ofSockets = map[string]*session.Session{}
	if err := p.openPaused(); err != nil {
		return nil, err
	}
	p.life, p.end = context.WithCancelCause(context.Background())
	p.fleet = instance.NewFleet(instance.Config{KeepFailed: config.KeepFailed, Output: config.Output, Metrics: p.Metrics, Log: config.Log})
	p.memory = pressure.NewGuard(holders{p}, catalogue.FreeMemory, runtime.GOMAXPROCS(0))
	catalogue.SetBudget(budget{p})
	if catalogue.Default() != "" {
		if err := p.withVariant(tokens.Operator, launch.Request{}, (*variant).makeStandard); err != nil {
			p.store.Close()
			return nil, err
		}
	} else {
		p.withBlank(launch.Request{}, func(t *variant) { p.blank = t })
	}
	p.addGauges()
	p.orphans()
	p.measure()
	return p, nil
}

// Start returns once the pool is serving. With a default package, that is when its first VM stands by, which may first need a snapshot.
func (p *Pool) Start(ctx context.Context) error {
	if p.standard == nil {
		p.mu.Lock()
		p.phase = Serving
		p.balance()
		p.mu.Unlock()
	} else if err := p.startFirst(ctx); err != nil {
		return err
	}
	p.sweepArchive()
	p.work.Go(p.maintain)
	// Listing the checkpoints gives those from earlier releases a copy of their packages.
	p.work.Go(func() { p.ListCheckpoints(p.life, tokens.Operator) })
	p.work.Go(func() { p.memory.Run(p.life) })
	return nil
}

func (p *Pool) startFirst(ctx context.Context) error {
	first, err := p.standard.startTrial(ctx)
	if err != nil {
		return err
	}
	p.mu.Lock()
	p.phase, p.standard.warm = Serving, true
	s := p.beginStart(p.standard)
	p.mu.Unlock()
	s.addToStandby(first)
	return nil
}

// maintain runs once a second. It checks the disk, works out the limit, and ends or pauses what is idle.
func (p *Pool) maintain() {
	ticker := time.NewTicker(time.Second)
	defer ticker.Stop()
	for searched := time.Now(); ; {
		select {
		case <-p.life.Done():
			return
		case <-ticker.C:
		}
		p.guardDisk()
		p.measure()
		p.closeIdleVariants()
		p.dropStaleResets()
		p.recountAtPeers()
		p.leases.watch()
		for _, s := range p.unsortedSessions() {
			s.Watch()
			p.expire(s)
		}
		p.pauseIdle()
		p.sweepArchive()
		if time.Since(searched) >= orphanInterval {
			p.orphans()
			searched = time.Now()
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

// Close ends every session, except paused ones with a URL, which stay on disk. Environments get their grace period, until ctx ends.
func (p *Pool) Close(ctx context.Context) {
	p.stopResuming()
	for _, s := range p.withShared() {
		if s.Lasts() && s.IsPaused() {
			s.CloseBecause(session.ErrRestarting)
		} else {
			s.CloseBecause(session.ErrStopping)
		}
	}
	p.mu.Lock()
	p.end(session.ErrStopping)
	p.mu.Unlock()
	p.fleet.Close(ctx)
	p.work.Wait()
	p.closeVariants(func(*variant) bool { return true })
	p.store.Close()
}

// withShared returns the sessions, plus the shared sessions that have no slot.
func (p *Pool) withShared() []*session.Session { return append(p.Sessions(), p.standardShared()...) }
