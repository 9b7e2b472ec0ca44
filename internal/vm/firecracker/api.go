//go:build linux

package firecracker

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"sync"
)

// maxReply bounds what is read from a VMM, which its guest may have taken over.
const maxReply = 1 << 20

type object = map[string]any

// api is the connection to one Firecracker, which answers one request at a time.
type api struct {
	dial func(context.Context) (net.Conn, error)

	mu   sync.Mutex
	conn net.Conn
}

func (a *api) put(ctx context.Context, path string, body object) error {
	return a.call(ctx, http.MethodPut, path, body)
}

func (a *api) call(ctx context.Context, method, path string, body object) (err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.conn == nil {
		if a.conn, err = a.dial(ctx); err != nil {
			return fmt.Errorf("firecracker: %w", err)
		}
	}
	conn := a.conn
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	fault, err := exchange(conn, method, path, body)
	// A late reply would be taken for the next one.
	if !stop() || err != nil {
		a.conn, _ = nil, conn.Close()
		return fmt.Errorf("firecracker: %w", cmp.Or(context.Cause(ctx), err))
	} else if fault != "" {
		return fmt.Errorf("firecracker: %s", fault)
	}
	return nil
}

// exchange returns Firecracker's own words if it refuses the request.
func exchange(conn net.Conn, method, path string, body object) (fault string, err error) {
	text, _ := json.Marshal(body) // plain data cannot fail
	request, err := http.NewRequest(method, "http://localhost"+path, bytes.NewReader(text))
	if err != nil {
		return "", err
	}
	request.Header.Set("Content-Type", "application/json")
	var whole bytes.Buffer
	_ = request.Write(&whole) // it writes to memory, so that Firecracker is woken once
	if _, err := whole.WriteTo(conn); err != nil {
		return "", err
	}
	response, err := http.ReadResponse(bufio.NewReader(io.LimitReader(conn, maxReply)), request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	if response.StatusCode == http.StatusNoContent {
		return "", nil
	}
	var reply struct {
		Fault string `json:"fault_message"`
	}
	_ = json.NewDecoder(response.Body).Decode(&reply) // the status will do
	return cmp.Or(reply.Fault, response.Status), nil
}

func (a *api) close() {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.conn != nil {
		_ = a.conn.Close()
	}
}
