//go:build linux

package gateway

import (
	"cmp"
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
	"github.com/openenvvm/openenvvm/internal/openenv/socket"
	"github.com/openenvvm/openenvvm/internal/pool"
)

// sessionHeader gives a socket's session id in the answer to its handshake.
const sessionHeader = "Openenvvm-Session"

// client is a client's socket.
type client struct {
	conn  *websocket.Conn
	stall time.Duration
	// heard is when the client last showed that it is there, in Unix nanoseconds.
	heard atomic.Int64
	// request has the values of the handshake's context.
	request context.Context
	// rhythm is followed only in a cluster.
	rhythm rhythm
}

// serveSocket joins a socket on path to its session: the one with an id, or else a new one.
func (g *Gateway) serveSocket(w http.ResponseWriter, r *http.Request, path, id string) {
	defer g.passing()()
	elsewhere := &remote{gateway: g, request: r, id: id, path: path}
	defer elsewhere.hangUp()
	s, err := g.sessionFor(r, elsewhere)
	if errors.Is(err, errNoPlace) {
		writeError(w, err)
		return
	} else if err != nil {
		g.refuseSocket(w, r, path, err)
		return
	}
	if s != nil {
		w.Header().Set(sessionHeader, s.ID)
	} else {
		w.Header().Set(sessionHeader, elsewhere.session)
	}
	if s != nil && id == "" {
		defer s.Close()
	}

	// The handshake comes before the VM, as the stock client allows it only 10 s.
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
	workers.Go(func() { defer gone(); c.watch(ctx) })

	var unsent []socket.Message
	if s != nil {
		unsent, err = g.serveLocally(ctx, c, requests, s, handshakeOf(r, path, id), id == "")
	}
	if s == nil || len(unsent) > 0 {
		err = elsewhere.serve(ctx, c, requests, unsent...)
	}
	c.finish(ctx, path, err)
}

// sessionFor returns a socket's session, or else nothing once it has connected to a peer.
func (g *Gateway) sessionFor(r *http.Request, elsewhere *remote) (*pool.Session, error) {
	if elsewhere.id != "" {
		s, peer, err := g.locate(r.Context(), elsewhere.id, false)
		if peer.IsValid() {
			err = elsewhere.connect(r.Context())
		}
		return s, err
	}
	s := g.pool.NewSession(pool.BySocket)
	taken, err := g.place(r, s, elsewhere.offer)
	if !taken && err == nil && g.isLeaving() && !originOf(r).peer {
		taken, err = true, elsewhere.connect(r.Context())
	}
	if taken || err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func handshakeOf(r *http.Request, path, id string) pool.Handshake {
	handshake := pool.Handshake{URL: url.URL{Host: r.Host, Path: path, RawQuery: r.URL.RawQuery}, Header: r.Header}
	if query := r.URL.Query(); id != "" && query.Get("session_id") == id {
		query.Del("session_id")
		handshake.URL.RawQuery = query.Encode()
	}
	return handshake
}

// serveLocally returns why the socket is to be closed, or else the reset that a
// peer is to answer. An owned session is the socket's own, and ends with it.
func (g *Gateway) serveLocally(ctx context.Context, c *client, requests <-chan socket.Message, s *pool.Session, h pool.Handshake, owned bool) (unsent []socket.Message, err error) {
	if owned {
		// The place is free before the client hears, as it may come straight back.
		defer s.Close()
		if err := s.Start(ctx); err != nil {
			return nil, err
		}
	}
	a, err := s.Attach(ctx, h)
	if err != nil {
		return nil, err
	}
	movable := owned && g.config.Cluster != nil
	sent := make(chan struct{})
	go func() {
		defer close(sent)
		for {
			select {
			case <-a.Life().Done():
				return
			case m := <-requests:
				if movable && c.rhythm.sent(m) && g.isLeaving() && a.HasReset() {
					unsent = append(unsent, m)
					a.Send(socket.Message{Data: []byte(`{"type":"close"}`)})
					return
				}
				a.Send(m)
			}
		}
	}()
	err = c.writeReplies(ctx, a, func(m socket.Message) bool { return movable && c.rhythm.answered(m) && g.isLeaving() })
	a.Detach()
	if owned {
		s.Close() // which ends a send that the guest is not reading
		<-sent
		return unsent, err
	}
	return nil, err
}

func (g *Gateway) refuseSocket(w http.ResponseWriter, r *http.Request, path string, refusal error) {
	if c, err := g.accept(w, r); err == nil {
		c.finish(context.Background(), path, refusal)
	}
}

func (g *Gateway) accept(w http.ResponseWriter, r *http.Request) (_ *client, err error) {
	c := &client{stall: g.config.StallTimeout, request: r.Context()}
	c.hear()
	c.conn, err = websocket.Accept(w, r, &websocket.AcceptOptions{
		InsecureSkipVerify: true, // guard has checked the origin
		Subprotocols:       subprotocols(r),
		OnPingReceived:     func(context.Context, []byte) bool { c.hear(); return true },
		OnPongReceived:     func(context.Context, []byte) { c.hear() },
	})
	if err == nil {
		c.conn.SetReadLimit(MaxMessage)
	}
	return c, err
}

func subprotocols(r *http.Request) []string {
	return strings.FieldsFunc(r.Header.Get("Sec-WebSocket-Protocol"), func(r rune) bool { return r == ',' || r == ' ' })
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

// writeReplies returns why the socket is to be closed.
func (c *client) writeReplies(ctx context.Context, a *pool.Attachment, isLast func(socket.Message) bool) error {
	for {
		select {
		case m := <-a.Replies():
			if err := c.reply(ctx, m, isLast(m)); err != nil {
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

// reply sends m. If that is the last before the client should move, it returns errMoved.
func (c *client) reply(ctx context.Context, m socket.Message, last bool) error {
	if !last {
		return write(ctx, c.conn, m, c.stall)
	}
	cork(c.request)
	return cmp.Or(write(ctx, c.conn, m, c.stall), error(errMoved))
}

func write(ctx context.Context, conn *websocket.Conn, m socket.Message, patience time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if m.Binary {
		return conn.Write(ctx, websocket.MessageBinary, m.Data)
	}
	return conn.Write(ctx, websocket.MessageText, m.Data)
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
		_ = c.reply(ctx, socket.Message{Data: pool.ErrorReply(path, openenv.Call{}, cause)}, false)
	}
	code := websocket.StatusCode(closed.Code)
	if code == 0 || code == websocket.StatusNoStatusRcvd {
		code = websocket.StatusNormalClosure
	}
	_ = c.conn.Close(code, closed.Reason)
}
