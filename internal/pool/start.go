//go:build linux

package pool

import (
	"context"
	"errors"
	"runtime"
	"slices"

	"github.com/openenvvm/openenvvm/internal/pool/instance"
	"github.com/openenvvm/openenvvm/internal/pool/machine"
	"github.com/openenvvm/openenvvm/internal/pool/metrics"
	"github.com/openenvvm/openenvvm/internal/vm"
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
	// crowded says that more sessions wait than can be started at once. With equal shares of the CPUs,
	// starts would then outrun the episodes that they add to, and each of those would take ever longer.
	crowded bool
}

// beginStart counts a start, until its end is called. The caller of both holds mu.
func (p *Pool) beginStart(t *template) pendingVM {
	s := pendingVM{t, !t.warm, len(p.waiters) > runtime.GOMAXPROCS(0)}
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
	i, err := s.start(s.life, func(ctx context.Context, output vm.Output) (machine.Machine, error) {
		if s.first {
			return s.origin.Source.First(ctx, output)
		}
		return s.origin.Source.Next(ctx, s.crowded, output)
	})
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

// handOver gives a running VM to a session that waits, if one does.
func (s pendingVM) handOver(i *instance.Instance) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.warm = true
	if !s.offer(i) {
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
		told = s.answer(delivery{err: err, final: final}, func(w *waiter) bool { return w.template == s.template }) && final
	}
	s.end()
}
