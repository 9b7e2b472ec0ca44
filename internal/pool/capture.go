//go:build linux

package pool

import (
	"context"
	"encoding/json"
	"net"
	"os"
	"path/filepath"

	"github.com/openenvvm/openenvvm/internal/guest/agent"
	"github.com/openenvvm/openenvvm/internal/openenv/socket"
	"github.com/openenvvm/openenvvm/internal/pool/machine"
	"github.com/openenvvm/openenvvm/internal/vm"
)

// sessionFile is the host's part of a captured episode.
const sessionFile = "session.json"

type savedSession struct {
	Episode episode
	ToolsID string
	// Path is that of the link, if there is one. Unread is what had been taken from its connection.
	Path   string
	Used   bool
	Unread []byte
}

// capture saves the episode into dir, between two requests, if admit accepts its VM as it is then.
func (s *Session) capture(ctx context.Context, dir string, admit func(machine.Machine) error) error {
	if s.pool.info.Cold {
		return ErrCold
	}
	defer s.hold()()
	ctx, release, err := s.takeTurn(ctx)
	if err != nil {
		return err
	}
	defer release()
	if err := s.awaitQuiet(ctx); err != nil {
		return err
	}
	if cause := s.failure(); cause != nil {
		return &LostError{cause}
	}
	if err := admit(s.guest.vm); err != nil {
		return err
	}

	saved := savedSession{Episode: s.episode, ToolsID: s.guest.toolsID}
	save := func(conn net.Conn, unread []byte) error {
		paused, err := s.guest.vm.Capture(dir, conn)
		if saved.Unread = unread; err == nil {
			s.pool.metrics.pause.Observe(paused.Seconds())
		}
		return err
	}
	if l := s.guest.link; l != nil && l.failure() == nil {
		saved.Path, saved.Used = l.path, l.used()
		err = l.conn.Hold(ctx, save)
	} else {
		err = save(nil, nil)
	}
	if err != nil {
		return err
	}
	text, _ := json.Marshal(saved) // plain data cannot fail
	return os.WriteFile(filepath.Join(dir, sessionFile), text, 0o600)
}

// startFrom gives a session that has a place a clone of what capture saved.
func (s *Session) startFrom(ctx context.Context, dir string, reseed bool) error {
	ctx, release, err := s.takeTurn(ctx)
	if err != nil {
		return err
	}
	defer release()
	var saved savedSession
	text, err := os.ReadFile(filepath.Join(dir, sessionFile))
	if err == nil {
		err = json.Unmarshal(text, &saved)
	}
	if err != nil {
		return err
	}
	scope := agent.ReseedNone
	if reseed {
		scope = agent.ReseedAll
	}
	guest, err := s.pool.startInstance(ctx, func(ctx context.Context, output vm.Output) (machine.Machine, error) {
		return s.pool.source.Restore(ctx, dir, scope, output)
	})
	if err != nil {
		return err
	}
	guest.taken.Store(true)
	guest.toolsID = saved.ToolsID
	if conn := guest.vm.Inherited(); conn != nil {
		guest.adopt(socket.Resume(conn, saved.Unread), saved.Path, nil, saved.Used)
	}
	s.mu.Lock()
	s.episode = saved.Episode
	s.mu.Unlock()
	s.install(guest)
	return nil
}
