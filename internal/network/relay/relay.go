// Package relay passes bytes between connections, untouched.
package relay

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"time"
)

// Join copies between a and b until both directions end, and closes them. The
// end of one direction is passed on, since a client may still await its answer.
func Join(a, b net.Conn) {
	var directions sync.WaitGroup
	directions.Go(func() { pass(a, b) })
	pass(b, a)
	directions.Wait()
	_, _ = a.Close(), b.Close()
}

func pass(to, from net.Conn) {
	if _, err := io.Copy(to, from); err != nil {
		// Closing plainly would make a broken stream look complete.
		Reset(from)
		Reset(to)
	} else if half, ok := to.(interface{ CloseWrite() error }); ok {
		_ = half.CloseWrite()
	} else {
		_ = to.Close()
	}
}

// Reset closes conn so that its peer sees an error.
func Reset(conn net.Conn) {
	if tcp, ok := conn.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0)
	}
	_ = conn.Close()
}

// Serve calls handle for each connection to listener, until ctx ends. Then it
// closes the listener and every connection, and waits for the handlers.
func Serve(ctx context.Context, listener net.Listener, handle func(net.Conn)) {
	defer context.AfterFunc(ctx, func() { _ = listener.Close() })()
	var handlers sync.WaitGroup
	defer handlers.Wait()
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			time.Sleep(50 * time.Millisecond) // out of descriptors, until a connection ends
			continue
		}
		handlers.Go(func() {
			defer conn.Close()
			defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
			handle(conn)
		})
	}
}

// Forward joins each connection to listener to one from dial, until ctx ends.
func Forward(ctx context.Context, listener net.Listener, dial func(context.Context) (net.Conn, error)) {
	Serve(ctx, listener, func(client net.Conn) { JoinDialled(ctx, client, dial) })
}

// JoinDialled joins client to a connection from dial until ctx ends, or resets
// it if there is none.
func JoinDialled(ctx context.Context, client net.Conn, dial func(context.Context) (net.Conn, error)) {
	server, err := dial(ctx)
	if err != nil {
		Reset(client)
		return
	}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	Join(client, server)
}
