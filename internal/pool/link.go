//go:build linux

package pool

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/openenvvm/openenvvm/internal/openenv"
	"github.com/openenvvm/openenvvm/internal/openenv/socket"
)

const (
	// maxUnanswered bounds the requests on record for a server that does not answer each.
	maxUnanswered = 1024
	// lastWords is how long a broken socket waits to learn whether the server has exited.
	lastWords = 3 * time.Second
)

// link is the socket to a guest's server. It outlives the client's, and knows
// whom each reply is for: OpenEnv has no request ids, but answers in order.
type link struct {
	conn *socket.Conn
	path string
	// ended is closed once err is set.
	ended chan struct{}
	// cut says that the pool dropped the socket during a message, which is no fault of the server's.
	cut atomic.Bool

	mu      sync.Mutex
	waiting []answerFunc
	// listener gets what no request asked for. hadClient says that the link has had one, here or in a parent.
	listener  *Attachment
	hadClient bool
	err       error
}

// answerFunc gets a reply, or the reason why none will come.
type answerFunc func(socket.Message, error)

func (g *instance) dial(ctx context.Context, target *url.URL, header http.Header) (*socket.Conn, error) {
	ctx, cancel := g.vm.WhileAlive(ctx)
	defer cancel()
	conn, err := g.vm.Dial(ctx)
	if err != nil {
		return nil, err
	}
	return socket.Open(ctx, conn, target, header)
}

// adopt makes conn the instance's link.
func (g *instance) adopt(conn *socket.Conn, path string, listener *Attachment, used bool) {
	l := &link{conn: conn, path: path, listener: listener, hadClient: used, ended: make(chan struct{})}
	g.link = l
	go func() {
		defer context.AfterFunc(g.vm.Life(), conn.Close)()
		err := l.pump()
		conn.Close()
		if !isClosure(err) && !l.cut.Load() && !errors.Is(l.failure(), errLinkClosed) {
			err = g.explainBreak(err)
		}
		l.finish(err)
	}()
}

func (g *instance) explainBreak(err error) error {
	select {
	case <-g.vm.Life().Done():
		return context.Cause(g.vm.Life())
	case <-time.After(lastWords):
		g.pool.metrics.fail(causeSocket)
		err = fmt.Errorf("the server broke off its socket: %w", err)
		g.noteFault(err)
		return err
	}
}

// openAhead opens /ws and asks for the state, which has the environment constructed.
func (g *instance) openAhead(ctx context.Context) bool {
	conn, err := g.dial(ctx, &url.URL{Host: "localhost", Path: "/ws"}, nil)
	if err != nil {
		return false
	}
	g.adopt(conn, "/ws", nil, false)
	text, err := g.link.exchange(ctx, []byte(`{"type":"state"}`))
	var reply struct {
		Type string
		Data struct{ Code any }
	}
	// Some environments have no state to give until they are reset.
	return err == nil && json.Unmarshal(text, &reply) == nil && (reply.Type == "state" || reply.Data.Code == openenv.CodeExecution)
}

func (l *link) pump() error {
	for {
		m, err := l.conn.Read()
		if err != nil {
			return err
		}
		l.mu.Lock()
		answer, listener := l.pop(), l.listener
		l.mu.Unlock()
		if answer != nil {
			answer(m, nil)
		} else if listener != nil {
			listener.deliver(m)
		}
	}
}

func (l *link) pop() (answer answerFunc) {
	if len(l.waiting) > 0 {
		answer = l.waiting[0]
		l.waiting = slices.Delete(l.waiting, 0, 1)
	}
	return answer
}

func (l *link) finish(err error) {
	l.mu.Lock()
	waiting, listener := l.waiting, l.listener
	l.waiting, l.err = nil, err
	l.mu.Unlock()
	for _, answer := range waiting {
		answer(socket.Message{}, err)
	}
	if listener != nil && isClosure(err) {
		listener.end(err)
	}
	close(l.ended)
}

func (l *link) failure() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.err
}

func (l *link) listen(a *Attachment) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.listener, l.hadClient = a, true
}

func (l *link) used() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.hadClient
}

// send calls answer exactly once. A message that is cut short by ctx ends the link.
func (l *link) send(ctx context.Context, m socket.Message, answer answerFunc) {
	l.mu.Lock()
	err := l.err
	var forgotten answerFunc
	if err == nil {
		if l.waiting = append(l.waiting, answer); len(l.waiting) > maxUnanswered {
			forgotten = l.pop()
		}
	}
	l.mu.Unlock()
	if err != nil {
		answer(socket.Message{}, err)
		return
	}
	if forgotten != nil {
		forgotten(socket.Message{}, &socket.CloseError{})
	}
	stop := context.AfterFunc(ctx, func() {
		l.cut.Store(true)
		l.conn.Close()
	})
	_ = l.conn.Write(m) // the pump sees whatever broke, and answers
	if !stop() {
		l.cut.Store(true) // before the caller can close the link
	}
}

// exchange sends a message of the pool's own, and returns the reply.
func (l *link) exchange(ctx context.Context, text []byte) ([]byte, error) {
	var reply socket.Message
	done := make(chan error, 1)
	l.send(ctx, socket.Message{Data: text}, func(m socket.Message, err error) {
		reply = m
		done <- err
	})
	select {
	case err := <-done:
		return reply.Data, err
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

var errLinkClosed = errors.New("the socket was closed")

// close ends the socket. On /ws the server hangs up only once its environment
// is closed, and close reports whether it did. /mcp gives no such sign.
func (l *link) close(ctx context.Context) (confirmed bool) {
	l.mu.Lock()
	wasOpen := l.err == nil
	l.listener, l.err = nil, errLinkClosed
	l.mu.Unlock()
	if l.cut.Load() {
		return false
	} else if !wasOpen {
		return true
	}
	defer context.AfterFunc(ctx, l.conn.Close)()
	if l.path == "/ws" {
		_ = l.conn.Write(socket.Message{Data: []byte(`{"type":"close"}`)})
	} else {
		_ = l.conn.WriteClose()
	}
	select {
	case <-l.ended:
	case <-ctx.Done():
		l.conn.Close()
	}
	return l.path == "/ws"
}

// wrap puts a JSON-RPC message in the form that the link's path carries.
func wrap(path string, call []byte) []byte {
	if path == "/ws" {
		return openenv.Envelope("mcp", json.RawMessage(call))
	}
	return call
}

// isClosure reports that the server chose to close the socket.
func isClosure(err error) bool {
	var closed *socket.CloseError
	return errors.As(err, &closed)
}
