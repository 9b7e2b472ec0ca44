//go:build linux

package session

import (
	"context"
	"net/http"
	"time"

	"github.com/openenvvm/openenvvm/internal/openenv"
	"github.com/openenvvm/openenvvm/internal/openenv/socket"
	"github.com/openenvvm/openenvvm/internal/pool/upstream"
)

// OpenTools readies the session for JSON-RPC calls over HTTP. If it has an
// episode, they will reach that. If not, it passes on call, which creates one.
func (s *Session) OpenTools(ctx context.Context, header http.Header, call []byte) error {
	defer s.hold()()
	return s.withLock(ctx, inTurn, func(ctx context.Context) error {
		// A session that is lost says so at its first call.
		if vm, err := s.live(); err == nil && vm.Server.ToolsID() == "" && vm.Server.ToolsPath() == "" {
			return vm.Server.OpenTools(ctx, header, call)
		}
		return nil
	})
}

type outcome struct {
	reply []byte
	err   error
}

// CallOverSocket sends a JSON-RPC call to an episode that HTTP cannot reach, and
// reports whether the session's episode is of that kind. A notification has no reply.
func (s *Session) CallOverSocket(ctx context.Context, call []byte) (reply []byte, sent bool, err error) {
	defer s.hold()()
	done := make(chan outcome, 1)
	err = s.withLock(ctx, inTurn, func(context.Context) error {
		vm, err := s.live()
		if err != nil {
			return err
		}
		path := vm.Server.ToolsPath()
		sent = path != ""
		if !sent {
			return nil
		}
		text := openenv.Wrap(path, call)
		parsed, r, began := openenv.ParseRequest(text), s.begin(ctx), time.Now()
		// OpenEnv answers a call over HTTP even if it has no id, so clients may leave that out.
		needsReply, isStep := parsed.WantsRefusal(path), parsed.Call.Method == openenv.MethodCallTool
		_, err = vm.Server.Send(upstream.Request{
			Message: socket.Message{Data: text}, Parsed: parsed, NeedsReply: needsReply, Event: func(socket.Message) {},
			Finish: func(m socket.Message, err error) {
				defer r.finish()
				switch {
				case !needsReply:
					done <- outcome{}
				case err != nil:
					done <- outcome{err: s.explain(vm, &LostError{Cause: err})}
				default:
					if isStep {
						s.config.Metrics.Step.Observe(time.Since(began).Seconds())
					}
					reply, err := openenv.Unwrap(path, m.Data)
					done <- outcome{reply, err}
				}
			},
		})
		if err != nil {
			r.finish()
		} else if isStep {
			s.limitStep(vm, r, nil)
		}
		return err
	})
	if err != nil || !sent {
		return nil, false, err
	}
	select {
	case o := <-done:
		return o.reply, true, o.err
	case <-ctx.Done():
		return nil, true, context.Cause(ctx)
	}
}
