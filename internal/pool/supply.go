//go:build linux

package pool

import (
	"context"
	"runtime"
	"slices"
	"time"

	"github.com/openenvvm/openenvvm/internal/guest/agent"
	"github.com/openenvvm/openenvvm/internal/pool/instance"
	"github.com/openenvvm/openenvvm/internal/pool/machine"
	"github.com/openenvvm/openenvvm/internal/pool/metrics"
	"github.com/openenvvm/openenvvm/internal/vm"
)

// supply is the part of a pool that starts VMs and hands them over.
type supply struct {
	standby  []*instance.Instance
	starting int
	// waiters are the sessions that have a slot and wait for a VM.
	waiters []chan delivery
	// backingOff holds the standby back for a moment after a VM failed to start.
	backingOff bool
}

type delivery struct {
	vm  *instance.Instance
	err error
}

// balance acts on any change to the slots, the waiters or the standby. The caller holds mu.
func (p *Pool) balance() {
	p.callQueue()
	for len(p.waiters) > 0 && len(p.standby) > 0 {
		p.deliver(delivery{vm: p.standby[0]})
		p.standby = slices.Delete(p.standby, 0, 1)
	}
	if p.phase == Draining && len(p.sessions) == 0 {
		select {
		case <-p.emptied:
		default:
			close(p.emptied)
		}
	}
	if p.phase == Starting || p.life.Err() != nil {
		return
	}
	wanted := len(p.waiters)
	if p.phase == Serving && !p.backingOff {
		affordable := len(p.standby) + int(max(p.memory.Room(), 0)/p.typicalBytes)
		wanted += min(p.config.Size, p.freeSlots(), affordable)
	}
	// More at once than there are CPUs would only make each one later.
	for p.starting+len(p.standby) < wanted && p.starting < runtime.GOMAXPROCS(0) {
		p.starting++
		p.work.Go(p.startOne)
	}
}

func (p *Pool) deliver(d delivery) {
	p.waiters[0] <- d
	p.waiters = slices.Delete(p.waiters, 0, 1)
}

func (p *Pool) startOne() {
	i, err := p.fleet.Start(p.life, p.source.Next)
	if err != nil {
		p.startFailed(err)
		return
	}
	if p.handOver(i) {
		return
	}
	if err := i.Warm(p.life); err != nil {
		i.Destroy()
		p.startFailed(err)
		return
	}
	p.addToStandby(i)
}

// handOver gives a running VM to a session that waits, if one does.
func (p *Pool) handOver(i *instance.Instance) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.waiters) == 0 {
		return false
	}
	p.starting--
	p.deliver(delivery{vm: i})
	p.balance()
	return true
}

// addToStandby pauses a warm VM and keeps it, unless a session waits for it.
func (p *Pool) addToStandby(i *instance.Instance) {
	if p.handOver(i) {
		return
	}
	if err := i.StandBy(p.life); err != nil {
		i.Destroy()
		p.startFailed(err)
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.starting--
	if i.Machine.Life().Err() == nil {
		p.standby = append(p.standby, i)
	}
	p.balance()
}

func (p *Pool) startFailed(err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.life.Err() == nil && !p.backingOff {
		p.config.Log.Warnf("A VM did not start: %v", err)
	}
	p.Metrics.Fail(metrics.VMStart)
	p.starting--
	p.backingOff = true
	if len(p.waiters) > 0 {
		p.deliver(delivery{err: err})
	}
	p.balance()
}

// Take returns a running VM that nobody has used.
func (p *Pool) Take(ctx context.Context) (*instance.Instance, error) {
	began := time.Now()
	for failed := false; ; {
		i, err := p.await(ctx)
		// One start can fail by chance, and that should not cost a trainer its episode.
		if err != nil && !failed && ctx.Err() == nil && p.life.Err() == nil {
			failed = true
			continue
		} else if err != nil {
			return nil, err
		}
		// A VM that died while it stood by is no concern of the session's.
		if err := i.Wake(ctx); err != nil {
			i.Destroy()
			if ctx.Err() != nil {
				return nil, context.Cause(ctx)
			}
			continue
		}
		p.Metrics.TimeToVM.Observe(time.Since(began).Seconds())
		return i, nil
	}
}

func (p *Pool) await(ctx context.Context) (*instance.Instance, error) {
	waiter := make(chan delivery, 1)
	p.mu.Lock()
	p.waiters = append(p.waiters, waiter)
	p.balance()
	p.mu.Unlock()
	select {
	case d := <-waiter:
		return d.vm, d.err
	case <-ctx.Done():
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if at := slices.Index(p.waiters, waiter); at >= 0 {
		p.waiters = slices.Delete(p.waiters, at, at+1)
		return nil, context.Cause(ctx)
	}
	d := <-waiter
	return d.vm, d.err
}

// Clone starts a VM from the capture in dir, for a session that has a slot.
func (p *Pool) Clone(ctx context.Context, dir string, reseed bool) (*instance.Instance, error) {
	p.trimStandby()
	scope := agent.ReseedNone
	if reseed {
		scope = agent.ReseedAll
	}
	return p.fleet.Start(ctx, func(ctx context.Context, output vm.Output) (machine.Machine, error) {
		return p.source.Restore(ctx, dir, scope, output)
	})
}

// trimStandby makes room for sessions that take no VM from the standby.
func (p *Pool) trimStandby() {
	p.mu.Lock()
	keep := min(len(p.standby), max(0, p.limit-len(p.sessions)))
	surplus := slices.Clone(p.standby[keep:])
	p.standby = slices.Delete(p.standby, keep, len(p.standby))
	p.mu.Unlock()
	for _, i := range surplus {
		i.Destroy()
	}
}

// forget takes a VM that has ended out of the standby.
func (p *Pool) forget(ended *instance.Instance) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.standby = slices.DeleteFunc(p.standby, func(i *instance.Instance) bool { return i == ended })
	p.balance()
}
