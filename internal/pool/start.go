//go:build linux

package pool

import (
	"errors"
	"runtime"
	"slices"

	"github.com/openenvvm/openenvvm/internal/pool/instance"
	"github.com/openenvvm/openenvvm/internal/pool/machine"
	"github.com/openenvvm/openenvvm/internal/pool/metrics"
)

// canStart allows no more restores at once than there are CPUs, which would only make each one later.
// A first VM may boot for minutes, so those are counted apart.
func (t *template) canStart() bool {
	if !t.warm {
		return t.starting == 0 && t.opening < 4*runtime.GOMAXPROCS(0)
	}
	return t.restoring < runtime.GOMAXPROCS(0)
}

// pendingVM is a VM on its way to a session or the standby.
type pendingVM struct {
	*template
	first bool
}

// beginStart counts a start, until its end is called. The caller of both holds mu.
func (p *Pool) beginStart(t *template) pendingVM {
	s := pendingVM{t, !t.warm}
	s.count(1)
	return s
}

func (s pendingVM) end() {
	s.count(-1)
	s.balance()
}

func (s pendingVM) count(change int) {
	s.starting += change
	if s.first {
		s.opening += change
	} else {
		s.restoring += change
	}
}

func (s pendingVM) run() {
	how := s.origin.Source.Next
	if s.first {
		how = s.origin.Source.First
	}
	i, err := s.start(s.life, how)
	if err != nil {
		s.fail(err)
		return
	}
	if s.handOver(i) {
		return
	}
	if err := i.Warm(s.life); err != nil {
		i.Destroy()
		s.fail(err)
		return
	}
	s.addToStandby(i)
}

// deliver answers the template's first waiter that can take the answer, if it has one. The caller holds mu.
func (t *template) deliver(d delivery) bool {
	at := slices.IndexFunc(t.waiters, func(w *waiter) bool { return w.template == t && (d.vm == nil || w.accepts(d.vm)) })
	if at >= 0 {
		t.waiters[at].delivered <- d
		t.waiters = slices.Delete(t.waiters, at, at+1)
	}
	return at >= 0
}

// handOver gives a running VM to a session that waits, if one does.
func (s pendingVM) handOver(i *instance.Instance) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.warm = true
	if !s.deliver(delivery{vm: i}) {
		return false
	}
	s.end()
	return true
}

// addToStandby pauses a warm VM and keeps it, unless a session waits for it.
func (s pendingVM) addToStandby(i *instance.Instance) {
	if s.handOver(i) || !s.resetAhead(i) || s.handOver(i) {
		return
	}
	if err := i.StandBy(s.life); err != nil {
		i.Destroy()
		s.fail(err)
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.replaced {
		i.Discard(errReplaced)
	} else if i.Machine.Life().Err() == nil {
		s.standby = append(s.standby, i)
	}
	s.end()
}

func (s pendingVM) fail(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if log := s.config.Log; s.life.Err() == nil && !s.backingOff && s.only != nil {
		log.Warnf("A VM did not start: %v", err)
	} else if s.life.Err() == nil && !s.backingOff {
		log.Warnf("A VM of %q did not start: %v", s.info.Request.Package, err)
	}
	s.Metrics.Fail(metrics.VMStart)
	s.backingOff = true
	s.recent = slices.DeleteFunc(s.recent, func(t *template) bool { return t == s.template })
	// If a package does not open or its server does not boot, all who wait for it are told.
	final := s.first && (!s.info.NoServer || errors.As(err, new(*machine.BrokenError)))
	for told := true; told; {
		told = s.deliver(delivery{err: err, final: final}) && final
	}
	s.end()
}
