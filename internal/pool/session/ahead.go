//go:build linux

package session

import (
	"context"

	"github.com/openenvvm/openenvvm/internal/pool/instance"
	"github.com/openenvvm/openenvvm/internal/pool/upstream"
)

// fitVM comes before each request. If the VM was reset ahead for another, the session moves
// to one that was not. The caller has the session lock.
func (s *Session) fitVM(ctx context.Context, next upstream.Reset) error {
	vm, _ := s.live()
	if vm == nil || !s.Info().ResetAhead {
		return nil
	}
	if vm.MarkRequested() && s.Kind != Shared {
		s.config.Scheduler.NoteFirstRequest(next)
	}
	for !vm.Server.Fits(next) {
		s.config.Metrics.ResetsAhead.WithLabelValues("missed").Inc()
		if err := s.replaceVM(ctx, next); err != nil {
			return err
		}
		vm = s.LastVM()
		vm.MarkRequested()
	}
	return nil
}

// wakeAfterReply follows a reply that was held, which need not wait for its VM to run. The caller has the session lock.
func (s *Session) wakeAfterReply(vm *instance.Instance) {
	s.config.Metrics.ResetsAhead.WithLabelValues("used").Inc()
	// A client that leaves now may come back to its episode.
	if err := vm.Wake(s.life); err != nil && s.life.Err() == nil {
		vm.Machine.Kill(err)
	}
}
