//go:build linux

package gateway

import (
	"bytes"
	"context"
	"net"
	"sync"
	"time"

	"github.com/coder/websocket"
	"golang.org/x/sys/unix"

	"github.com/openenvvm/openenvvm/internal/openenv"
	"github.com/openenvvm/openenvvm/internal/openenv/socket"
	"github.com/openenvvm/openenvvm/internal/pool"
)

// linger is how long a Service may go on sending new clients to a pool that is draining.
const linger = 5 * time.Second

// errMoved closes a socket so that its client opens another, which reaches another pool.
var errMoved = &socket.CloseError{Code: int(websocket.StatusServiceRestart), Reason: "this pool is stopping; connect again"}

// Drain waits until the pool has no session and nothing is being passed to a peer, or for ctx.
func (g *Gateway) Drain(ctx context.Context) {
	began := time.Now()
	if g.config.Cluster != nil {
		g.server.SetKeepAlivesEnabled(false)
	}
	g.pool.Drain(ctx)
	for ctx.Err() == nil && g.config.Cluster != nil && (g.passed.Load() > 0 || time.Since(began) < linger) {
		time.Sleep(50 * time.Millisecond)
	}
}

// passing counts a request or a socket that may go to a peer, until the function is called.
func (g *Gateway) passing() (done func()) {
	g.passed.Add(1)
	return func() { g.passed.Add(-1) }
}

// isLeaving reports that clients should go to the peers.
func (g *Gateway) isLeaving() bool { return g.config.Cluster != nil && g.pool.Phase() == pool.Draining }

// rhythm follows a socket's episodes, to find when its client is about to reset.
// Some ask for the state after the last step, so that is learnt from the episode before.
type rhythm struct {
	mu         sync.Mutex
	unanswered int
	done       bool
	// after counts the requests since the episode was done, and usual those of the one before, once learnt.
	after, usual int
	learnt       bool
}

// sent reports whether m is a reset.
func (r *rhythm) sent(m socket.Message) (isReset bool) {
	isReset = !m.Binary && bytes.Contains(m.Data, []byte("reset")) && openenv.ParseRequest(m.Data).Type == "reset"
	r.mu.Lock()
	defer r.mu.Unlock()
	r.unanswered++
	switch {
	case isReset && r.done:
		r.usual, r.learnt, r.done, r.after = r.after, true, false, 0
	case r.done:
		r.after++
	}
	return isReset
}

// answered reports whether m is the last reply before the next reset.
func (r *rhythm) answered(m socket.Message) (between bool) {
	done := openenv.EndsEpisode(m.Data)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.unanswered, r.done = max(r.unanswered-1, 0), r.done || done
	return r.done && r.learnt && r.after == r.usual && r.unanswered == 0
}

// cork holds what is written for a moment, so that a reply and the close after it
// arrive together. The stock client then opens a new socket for its next request;
// one that it had already sent would fail.
func cork(request context.Context) {
	if conn, ok := request.Value(connKey{}).(*net.TCPConn); ok {
		if raw, err := conn.SyscallConn(); err == nil {
			_ = raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_CORK, 1) })
		}
	}
}
