//go:build linux

package pool

import (
	"context"
	"encoding/json"
	"net/http"

	"github.com/openenvvm/openenvvm/internal/openenv"
	"github.com/openenvvm/openenvvm/internal/openenv/socket"
)

// OpenTools readies the session for JSON-RPC calls over HTTP. If it has an
// episode, they will reach that. If not, it passes on call, which creates one.
func (s *Session) OpenTools(ctx context.Context, header http.Header, call []byte) error {
	ctx, release, err := s.takeTurn(ctx)
	if err != nil {
		return err
	}
	defer release()
	defer s.hold()()
	if s.failure() != nil || s.guest.toolsID != "" || s.guest.ownedByLink() {
		return nil
	}
	return s.guest.openTools(ctx, header, call)
}

func (g *instance) openTools(ctx context.Context, header http.Header, call []byte) (err error) {
	ctx, cancel := g.vm.WhileAlive(ctx)
	defer cancel()
	g.dropSpareLink(ctx)
	g.toolsID, err = g.client.CreateSession(ctx, header, call)
	return err
}

// ownedByLink reports an episode that the server ties to the socket, and has no id for.
func (g *instance) ownedByLink() bool {
	return g.toolsID == "" && g.link != nil && g.link.used() && g.link.failure() == nil
}

// CallOverSocket sends a JSON-RPC call to an episode that HTTP cannot reach. It
// returns nothing if the session's episode is not of that kind.
func (s *Session) CallOverSocket(ctx context.Context, call []byte) ([]byte, error) {
	_, release, err := s.takeTurn(ctx)
	if err != nil {
		return nil, err
	}
	if s.failure() != nil || !s.guest.ownedByLink() {
		release()
		return nil, nil
	}
	defer s.hold()()
	l, answered := s.guest.link, s.beginRequest()
	var reply openenv.Message
	done := make(chan error, 1)
	l.send(s.life, socket.Message{Data: wrap(l.path, call)}, func(m socket.Message, err error) {
		if reply.Data = m.Data; l.path == "/ws" && err == nil {
			reply.Data = nil
			err = json.Unmarshal(m.Data, &reply)
		}
		answered()
		done <- err
	})
	release()
	select {
	case err := <-done:
		return reply.Data, err
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}
