//go:build linux

package pool

import (
	"context"
	"net"
	"sync"
	"time"

	"github.com/openenvvm/openenvvm/internal/control"
	"github.com/openenvvm/openenvvm/internal/guest/agent"
	"github.com/openenvvm/openenvvm/internal/text/terminal"
)

// Targets returns the sessions as an operator reaches them. Each starts from the pool's own item.
func (p *Pool) Targets(item control.Item) (targets []control.Target) {
	for _, s := range append(p.Sessions(), p.shared) {
		s.mu.Lock()
		guest := s.guest
		s.mu.Unlock()
		d := s.Describe()
		t := control.Target{Item: item, Journal: &terminal.Journal{}, Life: s.life, Open: s.openTask, Stop: func(time.Duration) { s.Close() }}
		t.ID, t.Kind, t.State, t.Created, t.PID, t.URL = s.ID, control.Session, d.State, d.Created, d.PID, item.URL+"/_vm/s/"+s.ID
		if guest != nil {
			t.Journal, t.Life = &guest.journal, guest.vm.Life()
		}
		if s == p.shared {
			if guest == nil {
				continue
			}
			// It lasts as long as the pool, and its next request gets a new VM.
			t.ID, t.URL, t.Stop = "shared-"+item.ID, item.URL, func(time.Duration) { guest.destroy() }
		}
		targets = append(targets, t)
	}
	return targets
}

// openTask starts an operator's task, during which the session is not idle.
func (s *Session) openTask(ctx context.Context, task agent.Task) (net.Conn, error) {
	ctx, release, err := s.takeTurn(ctx)
	if err != nil {
		return nil, err
	}
	defer release()
	if s.guest == nil || s.guest.vm.Life().Err() != nil {
		return nil, control.ErrNoGuest
	}
	conn, err := s.guest.vm.Open(ctx, task)
	if err != nil {
		return nil, err
	}
	s.tasks.Add(1)
	unhold := s.hold()
	return taskConn{conn, sync.OnceFunc(func() { unhold(); s.tasks.Add(-1) })}, nil
}

type taskConn struct {
	net.Conn
	ended func()
}

func (c taskConn) Close() error {
	c.ended()
	return c.Conn.Close()
}
