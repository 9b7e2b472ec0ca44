//go:build linux

package gateway

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coder/websocket"

	"github.com/openenvvm/openenvvm/internal/openenv"
	"github.com/openenvvm/openenvvm/internal/pool"
	"github.com/openenvvm/openenvvm/internal/socket"
)

// sessionHeader gives a socket's session id in the answer to its handshake.
const sessionHeader = "Openenvvm-Session"

// client is a client's socket.
type client struct {
	conn  *websocket.Conn
	stall time.Duration
	// heard is when the client last showed that it is there, in Unix nanoseconds.
	heard atomic.Int64
}

// serveSocket joins a socket to its session: s, the one that its query names, or a new one.
func (g *Gateway) serveSocket(w http.ResponseWriter, r *http.Request, s *pool.Session) {
	handshake := pool.Handshake{URL: url.URL{Host: r.Host, Path: r.URL.Path, RawQuery: r.URL.RawQuery}, Header: r.Header}
	id := r.URL.Query().Get("session_id")
	if id != "" && s == nil {
		if s = g.pool.Find(id); s == nil {
			g.refuseSocket(w, r, unknownSession(id))
			return
		}
	}
	if s != nil && id == s.ID {
		query := r.URL.Query()
		query.Del("session_id")
		handshake.URL.RawQuery = query.Encode()
	}
	owned := s == nil
	if owned {
		s = g.pool.NewSession(pool.BySocket)
		defer s.Close()
	}

	// The handshake comes before the VM, as the stock client allows it only 10 s.
	w.Header().Set(sessionHeader, s.ID)
	g.sockets.Add(1)
	defer g.sockets.Done()
	c, err := g.accept(w, r)
	if err != nil {
		return
	}
	// The reader is always at work, so pings are answered during any wait.
	ctx, gone := context.WithCancel(context.Background())
	requests := make(chan socket.Message, 1)
	var workers sync.WaitGroup
	defer workers.Wait()
	defer gone()
	defer c.conn.CloseNow()
	workers.Go(func() { defer gone(); c.read(ctx, requests) })
	workers.Go(func() { defer gone(); c.watch(ctx, r.Context()) })

	if owned {
		err = s.Start(ctx)
	}
	var a *pool.Attachment
	if err == nil {
		a, err = s.Attach(ctx, handshake)
	}
	if err == nil {
		workers.Go(func() { sendEach(a, requests) })
		err = c.writeReplies(ctx, a)
		a.Detach()
	}
	// The place is free before the client hears, as it may come straight back.
	if owned {
		s.Close()
	}
	c.finish(ctx, r.URL.Path, err)
}

func (g *Gateway) refuseSocket(w http.ResponseWriter, r *http.Request, refusal error) {
	if c, err := g.accept(w, r); err == nil {
		c.finish(context.Background(), r.URL.Path, refusal)
	}
}

func (g *Gateway) accept(w http.ResponseWriter, r *http.Request) (_ *client, err error) {
	c := &client{stall: g.config.StallTimeout}
	c.hear()
	c.conn, err = websocket.Accept(w, r, &websocket.AcceptOptions{
		InsecureSkipVerify: true, // guard has checked the origin
		Subprotocols:       strings.FieldsFunc(r.Header.Get("Sec-WebSocket-Protocol"), func(r rune) bool { return r == ',' || r == ' ' }),
		OnPingReceived:     func(context.Context, []byte) bool { c.hear(); return true },
		OnPongReceived:     func(context.Context, []byte) { c.hear() },
	})
	if err == nil {
		c.conn.SetReadLimit(MaxMessage)
	}
	return c, err
}

func (c *client) hear() { c.heard.Store(time.Now().UnixNano()) }

func (c *client) read(ctx context.Context, requests chan<- socket.Message) {
	for {
		kind, reader, err := c.conn.Reader(context.Background())
		if err != nil {
			return
		}
		stalled := time.AfterFunc(c.stall, func() { _ = c.conn.CloseNow() })
		data, err := io.ReadAll(reader)
		stalled.Stop()
		if err != nil {
			return
		}
		c.hear()
		select {
		case requests <- socket.Message{Binary: kind == websocket.MessageBinary, Data: data}:
		case <-ctx.Done():
			return
		}
	}
}

func sendEach(a *pool.Attachment, requests <-chan socket.Message) {
	for {
		select {
		case m := <-requests:
			a.Send(m)
		case <-a.Life().Done():
			return
		}
	}
}

// writeReplies returns why the socket is to be closed.
func (c *client) writeReplies(ctx context.Context, a *pool.Attachment) error {
	for {
		select {
		case m := <-a.Replies():
			if err := c.write(ctx, m); err != nil {
				return err
			}
		case <-a.Life().Done():
			if len(a.Replies()) == 0 {
				return context.Cause(a.Life())
			}
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (c *client) write(ctx context.Context, m socket.Message) error {
	ctx, cancel := context.WithTimeout(ctx, c.stall)
	defer cancel()
	if m.Binary {
		return c.conn.Write(ctx, websocket.MessageBinary, m.Data)
	}
	return c.conn.Write(ctx, websocket.MessageText, m.Data)
}

// finish closes the socket as the server did, or else says why first, as OpenEnv does.
func (c *client) finish(ctx context.Context, path string, cause error) {
	if ctx.Err() != nil {
		return
	}
	closed := &socket.CloseError{}
	if !errors.As(cause, &closed) {
		if errors.Is(cause, pool.ErrEnded) {
			cause = fmt.Errorf("%w, as it was deleted or its owner has gone", cause)
		}
		_ = c.write(ctx, socket.Message{Data: pool.ErrorReply(path, openenv.Call{}, cause)})
	}
	code := websocket.StatusCode(closed.Code)
	if code == 0 || code == websocket.StatusNoStatusRcvd {
		code = websocket.StatusNormalClosure
	}
	_ = c.conn.Close(code, closed.Reason)
}
