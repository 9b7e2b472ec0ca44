//go:build linux

package pool

import (
	"context"
	"maps"
	"runtime"
	"slices"
	"time"
)

// supply is the part of a pool that starts VMs and hands them over.
type supply struct {
	live     map[*instance]bool
	standby  []*instance
	starting int
	// orders are the sessions that have a place and wait for a VM.
	orders []chan delivery
	// resting holds the standby back for a moment after a VM failed to start.
	resting bool
}

type delivery struct {
	guest *instance
	err   error
}

// balance acts on any change to the places, the orders or the standby. The
// caller holds the lock.
func (p *Pool) balance() {
	p.callQueue()
	for len(p.orders) > 0 && len(p.standby) > 0 {
		p.deliver(delivery{guest: p.standby[0]})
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
	wanted := len(p.orders)
	if p.phase == Serving && !p.resting {
		wanted += min(p.config.Size, p.freePlaces(), len(p.standby)+int(max(p.memory.Room(), 0)/p.typicalBytes))
	}
	// More at once than there are CPUs would only make each one later.
	for p.starting+len(p.standby) < wanted && p.starting < runtime.GOMAXPROCS(0) {
		p.starting++
		p.work.Go(p.startOne)
	}
}

func (p *Pool) deliver(d delivery) {
	p.orders[0] <- d
	p.orders = slices.Delete(p.orders, 0, 1)
}

func (p *Pool) startOne() {
	guest, err := p.startInstance(p.life, p.source.Next)
	if err != nil {
		p.startFailed(err)
		return
	}
	if !p.handOver(guest) {
		p.warm(p.life, guest)
		p.stock(guest)
	}
}

// handOver gives a running VM to a session that waits, if one does.
func (p *Pool) handOver(guest *instance) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.orders) == 0 {
		return false
	}
	p.starting--
	p.deliver(delivery{guest: guest})
	p.balance()
	return true
}

// stock pauses a warm VM and adds it to the standby, unless a session waits for it.
func (p *Pool) stock(guest *instance) {
	if p.handOver(guest) {
		return
	}
	if err := guest.pause(p.life); err != nil {
		guest.destroy()
		p.startFailed(err)
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.starting--
	if p.live[guest] {
		p.standby = append(p.standby, guest)
	}
	p.balance()
}

func (p *Pool) startFailed(err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.life.Err() == nil && !p.resting {
		p.config.Log.Warnf("A VM did not start: %v", err)
	}
	p.metrics.fail(causeStart)
	p.starting--
	p.resting = true
	if len(p.orders) > 0 {
		p.deliver(delivery{err: err})
	}
	p.balance()
}

// take returns a running VM that nobody has used.
func (p *Pool) take(ctx context.Context) (*instance, error) {
	began := time.Now()
	for failed := false; ; {
		guest, err := p.order(ctx)
		// One start can fail by chance, and that should not cost a trainer its episode.
		if err != nil && !failed && ctx.Err() == nil && p.life.Err() == nil {
			failed = true
			continue
		} else if err != nil {
			return nil, err
		}
		guest.taken.Store(true)
		// A VM that died while it stood by is no concern of the session's.
		if err := guest.resume(ctx); err != nil {
			guest.destroy()
			if ctx.Err() != nil {
				return nil, context.Cause(ctx)
			}
			continue
		}
		p.metrics.wait.Observe(time.Since(began).Seconds())
		return guest, nil
	}
}

func (p *Pool) order(ctx context.Context) (*instance, error) {
	order := make(chan delivery, 1)
	p.mu.Lock()
	p.orders = append(p.orders, order)
	p.balance()
	p.mu.Unlock()
	select {
	case d := <-order:
		return d.guest, d.err
	case <-ctx.Done():
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if at := slices.Index(p.orders, order); at >= 0 {
		p.orders = slices.Delete(p.orders, at, at+1)
		return nil, context.Cause(ctx)
	}
	d := <-order
	return d.guest, d.err
}

// trimStandby makes room for sessions that take no VM from the standby.
func (p *Pool) trimStandby() {
	p.mu.Lock()
	keep := min(len(p.standby), max(0, p.limit-len(p.sessions)))
	surplus := slices.Clone(p.standby[keep:])
	p.standby = slices.Delete(p.standby, keep, len(p.standby))
	p.mu.Unlock()
	for _, guest := range surplus {
		guest.destroy()
	}
}

// forget takes a VM that has ended off the books.
func (p *Pool) forget(guest *instance) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.live, guest)
	p.standby = slices.DeleteFunc(p.standby, func(other *instance) bool { return other == guest })
	p.balance()
}

func (p *Pool) instances() []*instance {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Collect(maps.Keys(p.live))
}
