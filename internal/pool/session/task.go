//go:build linux

package session

import (
	"context"
	"net"
	"sync"

	"github.com/openenvvm/openenvvm/internal/control"
	"github.com/openenvvm/openenvvm/internal/guest/agent"
)

// OpenTask starts an operator's task in the session's VM, during which the session is not idle.
func (s *Session) OpenTask(ctx context.Context, task agent.Task) (opened net.Conn, err error) {
	if s.Describe().State != Live.String() {
		return nil, control.ErrNoGuest
	}
	err = s.withLock(ctx, urgent, func(ctx context.Context) error {
		vm, err := s.live()
		if err != nil {
			return control.ErrNoGuest
		}
		conn, err := vm.Machine.Open(ctx, task)
		if err != nil {
			return err
		}
		s.countTasks(1)
		unhold := s.hold()
		opened = taskConn{conn, sync.OnceFunc(func() { unhold(); s.countTasks(-1) })}
		return nil
	})
	return opened, err
}

func (s *Session) countTasks(change int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.tasks += change
}

type taskConn struct {
	net.Conn
	ended func()
}

func (c taskConn) Close() error {
	c.ended()
	return c.Conn.Close()
}
