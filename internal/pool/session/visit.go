//go:build linux

package session

import (
	"context"
	"net/http"

	"github.com/openenvvm/openenvvm/internal/pool/instance"
	"github.com/openenvvm/openenvvm/internal/pool/upstream"
)

// Purpose is what an HTTP request does to an episode.
type Purpose int

// The purposes. A Read changes nothing, and a Write is any other request.
const (
	Read Purpose = iota
	Write
	Reset
	Step
	ToolCall
)

// Visit is one HTTP request to a session's server.
type Visit struct {
	// Context ends with the VM, or when the request is no longer worth waiting for.
	Context   context.Context
	Transport http.RoundTripper
	// ToolsID is what the server calls the session, if that was made over HTTP.
	ToolsID string
	// Answered is called when the server has done its work. A stream may go on after that.
	Answered func()
	// Failed is called if the response says that the server did.
	Failed func(error)
	// Explain replaces the error of a request with why the session or the episode ended, if that has.
	Explain func(error) error
	Close   func()
}

// Visit readies the session for a request whose client waits until ctx ends. The caller closes the visit.
func (s *Session) Visit(ctx context.Context, purpose Purpose) (visit *Visit, err error) {
	u := inTurn
	if purpose == Reset {
		u = s.resetUrgency()
	}
	err = s.withLock(ctx, u, func(locked context.Context) error {
		vm, err := s.live()
		switch {
		case s.Kind == Shared && isLost(err):
			if err = s.replaceVM(locked, upstream.NoReset); err == nil {
				vm, err = s.live()
			}
		case s.Kind != Shared && purpose == Reset:
			if err = s.beforeReset(locked, upstream.NoReset); err == nil {
				vm, err = s.live()
			}
		case purpose == Step && err == nil:
			s.count(func(e *episode) { e.Steps++ })
		}
		if err == nil {
			visit = s.newVisit(ctx, vm, purpose)
		}
		return err
	})
	return visit, err
}

func (s *Session) newVisit(client context.Context, vm *instance.Instance, purpose Purpose) *Visit {
	r, unhold := s.begin(client), s.hold()
	if purpose == Step || purpose == ToolCall {
		s.limitStep(vm, r, nil)
	}
	ctx, cancel := vm.Machine.WhileAlive(context.WithoutCancel(client))
	stop := context.AfterFunc(client, func() {
		unhold()
		// A server works on after its client has left, and only its answer tells when a fork is safe again.
		if purpose != Read && s.Kind != Shared {
			<-r.finished.Done()
		}
		cancel()
	})
	return &Visit{
		Context: ctx, Transport: vm.Server.Transport(), ToolsID: vm.Server.ToolsID(), Answered: r.finish, Failed: vm.NoteException,
		Explain: func(err error) error { return s.explain(vm, err) },
		Close:   func() { stop(); cancel(); r.finish(); unhold() },
	}
}
