//go:build linux

package machinetest

import (
	"bytes"
	"context"
	"io"
	"net"
	"os"
	"sync"
	"syscall"
	"time"
)

// window is how much a connection holds before a write waits, as TCP's buffers would.
const window = 64 << 10

// Listener accepts connections that stay in memory. Unlike real ones they work
// under testing/synctest, and unlike those of [net.Pipe] they have a buffer.
type Listener struct {
	conns  chan net.Conn
	closed context.Context
	close  context.CancelFunc
}

// Listen returns a listener. The caller closes it.
func Listen() *Listener {
	l := &Listener{conns: make(chan net.Conn)}
	l.closed, l.close = context.WithCancel(context.Background())
	return l
}

// Dial connects to the listener.
func (l *Listener) Dial(ctx context.Context) (net.Conn, error) {
	near, far := Pipe()
	select {
	case l.conns <- far:
		return near, nil
	case <-l.closed.Done():
		return nil, syscall.ECONNREFUSED
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// Accept implements [net.Listener].
func (l *Listener) Accept() (net.Conn, error) {
	select {
	case conn := <-l.conns:
		return conn, nil
	case <-l.closed.Done():
		return nil, net.ErrClosed
	}
}

// Close implements [net.Listener].
func (l *Listener) Close() error {
	l.close()
	return nil
}

// Addr implements [net.Listener].
func (*Listener) Addr() net.Addr { return &net.TCPAddr{} }

// Pipe returns the two ends of a connection.
func Pipe() (net.Conn, net.Conn) {
	changed := sync.NewCond(&sync.Mutex{})
	a, b := &conn{changed: changed}, &conn{changed: changed}
	a.peer, b.peer = b, a
	return a, b
}

type conn struct {
	peer *conn
	// changed has the lock of both ends.
	changed     *sync.Cond
	unread      bytes.Buffer
	closed      bool
	read, write deadline
}

type deadline struct {
	at    time.Time
	timer *time.Timer
}

func (d *deadline) passed() bool { return !d.at.IsZero() && !time.Now().Before(d.at) }

func (c *conn) Read(p []byte) (int, error) {
	c.changed.L.Lock()
	defer c.changed.L.Unlock()
	for ; ; c.changed.Wait() {
		switch {
		case c.closed:
			return 0, net.ErrClosed
		case c.read.passed():
			return 0, os.ErrDeadlineExceeded
		case c.unread.Len() > 0:
			c.changed.Broadcast()
			return c.unread.Read(p)
		case c.peer.closed:
			return 0, io.EOF
		}
	}
}

func (c *conn) Write(p []byte) (written int, err error) {
	c.changed.L.Lock()
	defer c.changed.L.Unlock()
	for written < len(p) {
		switch room := window - c.peer.unread.Len(); {
		case c.closed:
			return written, net.ErrClosed
		case c.peer.closed:
			return written, syscall.EPIPE
		case c.write.passed():
			return written, os.ErrDeadlineExceeded
		case room == 0:
			c.changed.Wait()
		default:
			n, _ := c.peer.unread.Write(p[written:min(written+room, len(p))])
			written += n
			c.changed.Broadcast()
		}
	}
	return written, nil
}

func (c *conn) change(apply func()) error {
	c.changed.L.Lock()
	defer c.changed.L.Unlock()
	apply()
	c.changed.Broadcast()
	return nil
}

func (c *conn) set(d *deadline, at time.Time) error {
	return c.change(func() {
		if d.timer != nil {
			d.timer.Stop()
		}
		d.at = at
		if time.Until(at) > 0 {
			d.timer = time.AfterFunc(time.Until(at), func() { _ = c.change(func() {}) })
		}
	})
}

func (c *conn) Close() error                        { return c.change(func() { c.closed = true }) }
func (c *conn) SetReadDeadline(at time.Time) error  { return c.set(&c.read, at) }
func (c *conn) SetWriteDeadline(at time.Time) error { return c.set(&c.write, at) }
func (*conn) LocalAddr() net.Addr                   { return &net.TCPAddr{} }
func (*conn) RemoteAddr() net.Addr                  { return &net.TCPAddr{} }

func (c *conn) SetDeadline(at time.Time) error {
	_ = c.SetReadDeadline(at)
	return c.SetWriteDeadline(at)
}
