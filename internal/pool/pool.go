//go:build linux

// Package pool gives each session a VM of its own: it keeps some standing by,
// admits sessions within its limits, and destroys every VM that was used.
package pool

import (
	"context"
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/openenvvm/openenvvm/internal/pool/checkpoint"
	"github.com/openenvvm/openenvvm/internal/pool/machine"
	"github.com/openenvvm/openenvvm/internal/pool/pressure"
)

// ErrStopping refuses a session because the pool is shutting down.
var ErrStopping = errors.New("the pool is shutting down")

// Config says how a pool behaves.
type Config struct {
	// Size is how many VMs stand by.
	Size int
	// Max bounds the sessions and the standby together. If zero, memory does.
	Max int

	QueueTimeout, IdleTimeout time.Duration
	// FreshOnReset moves a session to a new VM at each reset after its first.
	FreshOnReset bool
	// RequireReset refuses a step in a session that was never reset.
	RequireReset bool
	Checkpoints  *checkpoint.Store

	// KeepFailed is how many failed episodes are kept.
	KeepFailed int
	// IDSuffix ends the id of each session and checkpoint.
	IDSuffix string

	// Output gets the guests' lines.
	Output func(session string, stderr bool, line string)
	Log    logrus.FieldLogger
}

// Pool is safe for concurrent use.
type Pool struct {
	Checkpoints *checkpoint.Store

	config  Config
	source  machine.Source
	info    machine.Info
	metrics *metrics
	memory  *pressure.Guard
	shared  *Session

	life context.Context
	end  context.CancelCauseFunc
	// work counts the goroutines that start, watch and retire VMs.
	work sync.WaitGroup

	// speaksState says that the server answers "state" on /ws as OpenEnv's own
	// does. keepSocket says that the last session could use a socket opened ahead.
	speaksState bool
	keepSocket  atomic.Bool

	mu       sync.Mutex
	phase    Phase
	sessions map[string]*Session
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
	p := &Pool{config: config, source: source, info: source.Info(), Checkpoints: config.Checkpoints, phase: Starting, sessions: map[string]*Session{}, emptied: make(chan struct{})}
	p.life, p.end = context.WithCancelCause(context.Background())
	p.live = map[*instance]bool{}
	p.memory = pressure.NewGuard(holders{p}, source.FreeMemory, runtime.GOMAXPROCS(0))
	p.metrics = newMetrics(p)
	p.shared = p.newSession(shared, string(shared))
	p.keepSocket.Store(true)
	p.measure()
	return p
}

// Start returns once the first VM stands by, which takes the snapshot if there is none.
func (p *Pool) Start(ctx context.Context) error {
	first, err := p.startInstance(ctx, p.source.First)
	if err != nil {
		return err
	}
	p.speaksState = true
	p.speaksState = p.warm(ctx, first)
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	p.mu.Lock()
	p.phase, p.starting = Serving, 1
	p.mu.Unlock()
	p.stock(first)
	p.work.Go(p.tend)
	p.work.Go(func() { p.memory.Run(p.life) })
	return nil
}

// tend does what no event prompts.
func (p *Pool) tend() {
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
			if s.rest(); s.idleFor() > p.config.IdleTimeout {
				s.log.Infof("Ending the session, which has been idle for %v", p.config.IdleTimeout)
				p.metrics.expired.Inc()
				s.Close()
			}
		}
	}
}

// Drain refuses new sessions, and waits for the others to end or for ctx.
func (p *Pool) Drain(ctx context.Context) {
	p.mu.Lock()
	if p.phase != Draining {
		p.phase = Draining
		p.balance()
	}
	p.mu.Unlock()
	select {
	case <-p.emptied:
	case <-ctx.Done():
	}
}

// Close ends every session. Their environments get their grace, until ctx ends.
func (p *Pool) Close(ctx context.Context) {
	past, cancel := context.WithCancel(ctx)
	cancel()
	p.Drain(past)
	defer context.AfterFunc(ctx, func() { p.end(ErrStopping) })()
	for _, s := range append(p.Sessions(), p.shared) {
		s.closeBecause(ErrStopping)
	}
	for _, guest := range p.instances() {
		if guest.retiring.Load() {
			<-guest.vm.Life().Done()
		}
	}
	p.mu.Lock()
	p.end(ErrStopping)
	p.mu.Unlock()
	p.work.Wait()
}

// Shared returns the session that serves every request which names none.
func (p *Pool) Shared() *Session { return p.shared }

// Find returns the session with an id, or nil.
func (p *Pool) Find(id string) *Session {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.sessions[id]
}
