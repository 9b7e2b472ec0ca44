//go:build linux

package pool

import (
	"context"
	"errors"
	"time"

	"github.com/openenvvm/openenvvm/internal/openenv"
	"github.com/openenvvm/openenvvm/internal/openenv/socket"
)

// ErrReplaced ends a socket whose session has been given another.
var ErrReplaced = errors.New("another socket has attached to this session")

var errNeverReset = errors.New("this session has not been reset; if the client reconnected, its episode is gone, so call reset()")

// Attachment is a client's socket to a session. A session has one at a time.
type Attachment struct {
	session   *Session
	handshake Handshake
	// replies has room for one, so that a client that is slow to read it does
	// not keep the guest's pings from being answered.
	replies chan socket.Message
	life    context.Context
	end     context.CancelCauseFunc
	release func()
	warned  bool
}

// Attach connects a socket to the session's server. It takes over from any
// other, which may be a dropped one that has not been noticed yet. The caller detaches it.
func (s *Session) Attach(ctx context.Context, h Handshake) (*Attachment, error) {
	s.mu.Lock()
	if s.client != nil {
		s.client.end(ErrReplaced) // first, as it may have the turn
	}
	s.mu.Unlock()
	ctx, release, err := s.takeTurn(ctx)
	if err != nil {
		return nil, err
	}
	defer release()

	a := &Attachment{session: s, handshake: h, replies: make(chan socket.Message, 1), release: s.hold()}
	a.life, a.end = context.WithCancelCause(s.life)
	// A session whose VM has died still takes a socket, since a reset will mend it.
	if s.failure() == nil {
		if err := s.guest.connect(ctx, a); err != nil && s.failure() == nil {
			a.end(err)
			a.release()
			return nil, err
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.client != nil {
		s.client.end(ErrReplaced)
	}
	s.client = a
	return a, nil
}

// Replies has the messages for the client. Those meant for an earlier socket never come.
func (a *Attachment) Replies() <-chan socket.Message { return a.replies }

// Life ends when the socket should be closed. Its cause is a
// [*socket.CloseError] if the server or the client asked for that.
func (a *Attachment) Life() context.Context { return a.life }

// HasReset reports whether the session has had an episode.
func (a *Attachment) HasReset() bool { return a.session.Describe().Resets > 0 }

// Detach leaves the episode as it is, for another socket to find.
func (a *Attachment) Detach() {
	a.end(ErrEnded)
	a.release()
}

// attached returns the session's socket, if it has one.
func (s *Session) attached() *Attachment {
	if s.client == nil || s.client.life.Err() != nil {
		return nil
	}
	return s.client
}

func (a *Attachment) deliver(m socket.Message) {
	select {
	case a.replies <- m:
	case <-a.life.Done():
	}
}

// Send passes a message to the server, or answers it. It does not wait for the reply.
func (a *Attachment) Send(m socket.Message) {
	s := a.session
	ctx, release, err := s.takeTurn(a.life)
	if err != nil {
		return
	}
	defer release()
	if a.life.Err() != nil {
		return
	}
	var request openenv.Request
	if !m.Binary {
		request = openenv.ParseRequest(m.Data)
	}
	path := a.handshake.URL.Path
	switch {
	case request.Call.Method == openenv.MethodCreate:
		a.answer(ctx, wrap(path, request.Call.Result(openenv.Object{"session_id": s.ID})))
		return
	case path != "/ws":
	case request.Type == "close":
		// The environment is closed when the session ends, which may be later.
		if s.awaitQuiet(ctx) == nil {
			a.end(&socket.CloseError{})
		}
		return
	case request.Type == "reset":
		err = s.beforeReset(ctx)
	case request.Type == "step":
		err = a.beforeStep(request)
	}
	if cause := s.failure(); err == nil && cause != nil {
		err = &LostError{cause}
	}
	if err != nil {
		a.answer(ctx, ErrorReply(path, request.Call, err))
		return
	}
	a.forward(request, m)
}

func (a *Attachment) forward(request openenv.Request, m socket.Message) {
	s, began := a.session, time.Now()
	guest, answered := s.guest, s.beginRequest()
	guest.link.send(s.life, m, func(reply socket.Message, err error) {
		defer answered()
		switch {
		case err == nil:
			s.pool.metrics.observe(request, time.Since(began))
			if s.pool.config.KeepFailed > 0 && request.Type != "state" {
				if raised := openenv.ExecutionError(reply.Data); raised != nil {
					guest.noteFault(raised)
				}
			}
			a.deliver(reply)
		case !isClosure(err):
			a.deliver(socket.Message{Data: ErrorReply(a.handshake.URL.Path, request.Call, &LostError{err})})
		}
	})
}

// answer sends a reply of the pool's own, after those that are due before it.
func (a *Attachment) answer(ctx context.Context, text []byte) {
	if a.session.awaitQuiet(ctx) == nil {
		a.deliver(socket.Message{Data: text})
	}
}

// beforeStep notices a step with no reset, which is what the stock client sends
// after it has silently reconnected.
func (a *Attachment) beforeStep(request openenv.Request) error {
	s := a.session
	if s.episode.Resets == 0 && request.Action != "list_tools" {
		s.pool.metrics.unreset.Inc()
		if !a.warned {
			a.warned = true
			s.log.Warn("A step came before any reset. If the client reconnected, it has lost its episode; --require-reset refuses such steps")
		}
		if s.pool.config.RequireReset {
			return errNeverReset
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.episode.Steps++
	return nil
}

// ErrorReply returns what OpenEnv itself would send for err, on a socket at
// path or in reply to a call.
func ErrorReply(path string, call openenv.Call, err error) []byte {
	code, rpcCode, extra := openenv.CodeSession, openenv.RPCInternal, openenv.Object(nil)
	var full *FullError
	if errors.As(err, &full) {
		extra = openenv.Object{"active_sessions": full.Active, "max_sessions": full.Max}
	}
	if full != nil || errors.Is(err, ErrStopping) {
		code, rpcCode = openenv.CodeCapacity, openenv.RPCCapacity
	}
	if path == "/ws" {
		return openenv.ErrorMessage(code, err.Error(), extra)
	}
	return call.Failure(rpcCode, err.Error(), extra)
}
