//go:build linux

package pool

import (
	"context"
	"errors"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/openenvvm/openenvvm/internal/openenv"
	"github.com/openenvvm/openenvvm/internal/pool/machine"
	"github.com/openenvvm/openenvvm/internal/text/terminal"
	"github.com/openenvvm/openenvvm/internal/vm"
)

// CloseGrace is how long an environment's close() may take before its VM is destroyed.
const CloseGrace = 5 * time.Second

// instance is a VM and the host's connections to its server. One goroutine at a
// time has the use of it: the pool's, and then whichever has its session's turn.
type instance struct {
	pool   *Pool
	vm     machine.Machine
	client *openenv.Client
	// owner is the id of its session, once it has one.
	owner                               atomic.Pointer[string]
	taken, retiring, destroyed, evicted atomic.Bool
	journal                             terminal.Journal
	// fault is why the episode is one to keep, if it is.
	fault   atomic.Pointer[error]
	keeping sync.Once

	paused, resting bool
	link            *link
	// toolsID is the server's own id for the session that was made over HTTP.
	toolsID string
}

// startInstance starts a VM, which lasts until it is destroyed or the pool ends.
func (p *Pool) startInstance(ctx context.Context, start func(context.Context, vm.Output) (machine.Machine, error)) (*instance, error) {
	g := &instance{pool: p}
	stdout, stderr := g.lines(false), g.lines(true)
	var err error
	if g.vm, err = start(ctx, vm.Output{Stdout: stdout, Stderr: stderr}); err != nil {
		return nil, err
	}
	g.client = openenv.NewDialClient(g.vm.Dial)

	p.mu.Lock()
	defer p.mu.Unlock()
	if p.life.Err() != nil {
		return nil, errors.Join(ErrStopping, g.vm.Close())
	}
	p.live[g] = true
	p.work.Go(func() {
		g.watch()
		stdout.Flush()
		stderr.Flush()
		p.forget(g)
	})
	return g, nil
}

func (g *instance) lines(stderr bool) *terminal.Lines {
	return terminal.NewLines(func(line string) {
		g.journal.Add(stderr, line)
		g.pool.config.Output(g.label(), stderr, line)
	})
}

func (g *instance) label() string {
	if owner := g.owner.Load(); owner != nil {
		return *owner
	}
	return "standby"
}

// watch frees all that the VM holds as soon as it ends, whatever the reason.
func (g *instance) watch() {
	log := g.pool.config.Log
	select {
	case <-g.pool.life.Done():
	case <-g.vm.Life().Done():
		if cause := context.Cause(g.vm.Life()); !g.retiring.Load() {
			log.WithField("session", g.label()).Warnf("The VM died: %v", cause)
			g.pool.metrics.fail(causeOf(cause))
		}
	}
	g.keepIfFailed()
	if err := g.vm.Close(); err != nil {
		log.Warnf("A VM's files were left behind: %v", err)
	}
	g.client.Close()
}

func (g *instance) destroy() {
	g.retiring.Store(true)
	g.destroyed.Store(true)
	_ = g.vm.Close() // what is left goes with the launcher's folder
}

// retire lets the environment close, and then destroys the VM. It does not wait.
func (g *instance) retire() {
	g.retiring.Store(true)
	g.wake()
	g.pool.mu.Lock()
	defer g.pool.mu.Unlock()
	if g.pool.life.Err() != nil {
		return
	}
	g.pool.work.Go(func() {
		defer g.destroy()
		g.keepIfFailed()
		ctx, cancel := g.vm.WhileAlive(g.pool.life)
		defer cancel()
		ctx, cancel = context.WithTimeout(ctx, CloseGrace)
		defer cancel()
		confirmed := g.closeLink(ctx)
		if g.toolsID != "" {
			g.client.CloseSession(ctx, g.toolsID)
		} else if !confirmed {
			<-ctx.Done()
		}
		g.vm.Flush(ctx)
	})
}

// closeLink ends the socket, and reports whether its environment is known to be closed.
func (g *instance) closeLink(ctx context.Context) bool {
	l := g.link
	g.link = nil
	return l == nil || l.close(ctx)
}

// warm runs the code of a first request in this VM's own process, which is
// slow after a restore. It reports whether the server answered on /ws as
// OpenEnv's own does; the socket then stays open for the session to use.
func (p *Pool) warm(ctx context.Context, g *instance) bool {
	ctx, cancel := context.WithTimeout(ctx, p.info.Patience/2)
	defer cancel()
	if p.info.WarmWithReset {
		_ = g.client.WarmReset(ctx) // the session's own will show any fault
	}
	answered := p.speaksState && g.openAhead(ctx)
	if !answered || !p.keepSocket.Load() {
		g.closeLink(ctx)
		_, _, _ = g.client.Do(ctx, http.MethodGet, "/health", "")
		g.client.Close()
	}
	return answered
}

func (g *instance) pause(ctx context.Context) error {
	g.paused = true
	return g.vm.Pause(ctx)
}

func (g *instance) resume(ctx context.Context) error {
	if !g.paused {
		return context.Cause(g.vm.Life())
	}
	g.paused = false
	return g.vm.Resume(ctx)
}
