//go:build linux

package pool

import (
	"context"
	"net/http"
)

// Visit is one HTTP request to a session's server.
type Visit struct {
	// Context ends with the request or the VM.
	Context   context.Context
	Transport http.RoundTripper
	// ToolsID is what the server calls the session, if that was made over HTTP.
	ToolsID string
	// Answered is called when the response begins. A stream may go on after that.
	Answered func()
	// Failed is called if the response says that the server did.
	Failed func(error)
	Close  func()
}

// Visit readies the session for a request to route, such as "POST /reset". The
// caller closes the visit.
func (s *Session) Visit(ctx context.Context, route string) (*Visit, error) {
	turn, release, err := s.takeTurn(ctx)
	if err != nil {
		return nil, err
	}
	defer release()
	switch {
	case s.Kind == shared && s.failure() != nil:
		err = s.move(turn)
	case s.Kind == shared:
	case route == "POST /reset":
		err = s.beforeReset(turn)
	case route == "POST /step":
		s.mu.Lock()
		s.episode.Steps++
		s.mu.Unlock()
	}
	if cause := s.failure(); err == nil && cause != nil {
		err = &LostError{cause}
	}
	if err != nil {
		return nil, err
	}

	ctx, cancel := s.guest.vm.WhileAlive(ctx)
	answered, unhold := s.beginRequest(), s.hold()
	return &Visit{
		Context: ctx, Transport: s.guest.client.Transport(), ToolsID: s.guest.toolsID, Answered: answered, Failed: s.guest.noteFault,
		Close: func() { cancel(); answered(); unhold() },
	}, nil
}
