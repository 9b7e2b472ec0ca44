//go:build linux

package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/openenvvm/openenvvm/internal/openenv"
	"github.com/openenvvm/openenvvm/internal/openenv/socket"
	"github.com/openenvvm/openenvvm/internal/pool/instance"
	"github.com/openenvvm/openenvvm/internal/pool/upstream"
)

// Attachment is a client's socket to a session. A session has one at a time.
type Attachment struct {
	session   *Session
	handshake upstream.Handshake
	// replies has room for one, so that a client that is slow to read it does
	// not keep the guest's pings from being answered.
	replies chan socket.Message
	life    context.Context
	end     context.CancelCauseFunc
	release func()

	// These are used by Send alone. last is the newest request.
	warned bool
	last   *request
}

// listener gives an attachment what the server sends unasked.
type listener struct{ *Attachment }

func (l listener) Deliver(m socket.Message) { l.deliver(m) }
func (l listener) End(cause error)          { l.end(cause) }

// Attach connects a socket to the session's server. It takes over from any
// other, which may be a dropped one that has not been noticed yet. The caller detaches it.
func (s *Session) Attach(ctx context.Context, h upstream.Handshake) (*Attachment, error) {
	a := &Attachment{session: s, handshake: h, replies: make(chan socket.Message, 1), release: s.hold()}
	a.life, a.end = context.WithCancelCause(s.life)
	s.replaceClient(nil) // first, as the other may have the session lock
	err := s.withLockAndAnyVM(ctx, urgent, func(ctx context.Context) error {
		if !h.Ordinary() {
			if err := s.fitVM(ctx, upstream.NoReset); err != nil {
				return err
			}
		}
		s.replaceClient(a)
		// A session that is lost still takes a socket, since a reset will repair it.
		vm, err := s.live()
		if isLost(err) {
			return nil
		} else if err != nil {
			return err
		}
		discarded, err := vm.Server.Connect(ctx, h, listener{a})
		if discarded {
			s.count(func(e *episode) { e.Discarded = true })
		}
		if _, lost := s.live(); isLost(lost) {
			return nil
		} else if err != nil {
			a.end(err)
		}
		return err
	})
	if err != nil {
		a.Detach()
		return nil, err
	}
	return a, nil
}

func (s *Session) replaceClient(a *Attachment) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.client != nil {
		s.client.end(ErrReplaced)
	}
	s.client = a
}

// attached returns the session's socket, if it has one.
func (s *Session) attached() *Attachment {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.client == nil || s.client.life.Err() != nil {
		return nil
	}
	return s.client
}

// Replies has the messages for the client. Those meant for an earlier socket never come.
func (a *Attachment) Replies() <-chan socket.Message { return a.replies }

// Life ends when the socket should be closed. Its cause is a
// [*socket.CloseError] if the server or the client asked for that.
func (a *Attachment) Life() context.Context { return a.life }

// Detach leaves the episode as it is, for another socket to find.
func (a *Attachment) Detach() {
	a.end(ErrEnded)
	a.release()
}

func (a *Attachment) deliver(m socket.Message) {
	if a.life.Err() != nil {
		return
	}
	select {
	case a.replies <- m:
	case <-a.life.Done():
	}
}

// Send passes a message to the server, or answers it. It returns once the message
// has been written or the attachment has ended. One goroutine at a time may call it.
func (a *Attachment) Send(m socket.Message) {
	var parsed openenv.Request
	if !m.Binary {
		parsed = openenv.ParseRequest(m.Data)
	}
	switch path := a.handshake.URL.Path; {
	case parsed.Call.Method == openenv.MethodCreate:
		a.answer(openenv.Wrap(path, parsed.Call.Result(openenv.Object{"session_id": a.session.ID})))
	case path == openenv.PathWS && parsed.Type == "close":
		// The environment is closed when the session ends, which may be later.
		a.awaitReplies(a.life)
		a.end(&socket.CloseError{})
	default:
		written, err := a.forward(parsed, m)
		if err != nil && parsed.WantsRefusal(path) {
			a.answer(ErrorReply(path, parsed.Call, err))
		} else if err == nil {
			select {
			case <-written:
			case <-a.life.Done():
			}
		}
	}
}

func (a *Attachment) forward(parsed openenv.Request, m socket.Message) (written <-chan struct{}, err error) {
	s, onWS, u := a.session, a.handshake.URL.Path == openenv.PathWS, inTurn
	isReset, reset := onWS && parsed.Type == "reset", upstream.NoReset
	if isReset {
		u, reset = s.resetUrgency(), upstream.ParseReset(m.Data)
	}
	err = s.withLockAndAnyVM(a.life, u, func(ctx context.Context) (err error) {
		switch {
		case a.life.Err() != nil:
			err = context.Cause(a.life)
		case isReset:
			err = s.beforeReset(ctx, reset)
		case onWS && parsed.Type == "step":
			err = a.beforeStep(parsed)
		}
		if err == nil {
			err = s.fitVM(ctx, reset)
		}
		if err != nil {
			return err
		}
		vm, err := s.live()
		if err != nil {
			return err
		}
		if vm.Server.Held() != upstream.NoReset {
			defer s.wakeAfterReply(vm)
		}
		written, err = a.sendTo(vm, parsed, m)
		return err
	})
	return written, err
}

func (a *Attachment) sendTo(vm *instance.Instance, parsed openenv.Request, m socket.Message) (<-chan struct{}, error) {
	s, path, began := a.session, a.handshake.URL.Path, time.Now()
	isStep := parsed.Type == "step" || parsed.Call.Method == openenv.MethodCallTool || path == openenv.PathHarness
	r := s.begin(a.life)
	written, err := vm.Server.Send(upstream.Request{Message: m, Parsed: parsed, Event: a.deliver, Finish: func(reply socket.Message, err error) {
		defer r.finish()
		r.answer()
		if err != nil {
			if !upstream.IsClosure(err) && !errors.Is(err, upstream.ErrUnanswered) && parsed.WantsRefusal(path) {
				a.deliver(socket.Message{Data: ErrorReply(path, parsed.Call, &LostError{Cause: err})})
			}
			return
		}
		if isStep {
			s.config.Metrics.Step.Observe(time.Since(began).Seconds())
		} else if parsed.Type == "reset" {
			s.config.Metrics.Reset.Observe(time.Since(began).Seconds())
			defer vm.Machine.RecordWorkingSet()
		}
		if raised := openenv.ExecutionError(reply.Data); raised != nil && parsed.Type != "state" {
			vm.NoteException(fmt.Errorf("%.40s raised an exception: %w", cmp.Or(parsed.Type, "a request"), raised))
		}
		a.deliver(reply)
	}})
	if err != nil {
		r.finish()
		return nil, &LostError{Cause: err}
	}
	if isStep {
		s.limitStep(vm, r, a.last)
	}
	a.last = r
	return written, nil
}

// awaitReplies waits until this socket's requests have been answered, or for ctx.
func (a *Attachment) awaitReplies(ctx context.Context) {
	for _, r := range a.session.requests() {
		if r.client == a.life {
			select {
			case <-r.finished.Done():
			case <-a.life.Done():
			case <-ctx.Done():
			}
		}
	}
}

// answer sends a reply of the pool's own, after those that are due before it.
func (a *Attachment) answer(text []byte) {
	a.awaitReplies(a.life)
	a.deliver(socket.Message{Data: text})
}

// beforeStep notices a step with no reset, which is what the stock client sends
// after it has silently reconnected.
func (a *Attachment) beforeStep(parsed openenv.Request) error {
	s := a.session
	if _, err := s.live(); err != nil {
		return err
	}
	if e := s.history(); (e.Resets == 0 || e.Discarded) && parsed.Action != "list_tools" {
		s.config.Metrics.Unreset.Inc()
		if !a.warned {
			a.warned = true
			s.log.Warn("A step came before any reset. If the client reconnected, it has lost its episode; --require-reset refuses such steps")
		}
		if s.config.RequireReset {
			return errNeverReset
		}
	}
	s.count(func(e *episode) { e.Steps++ })
	return nil
}
