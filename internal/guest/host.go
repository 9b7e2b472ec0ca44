//go:build linux

package guest

import (
	"io"
	"net"
	"sync"

	"github.com/openenvvm/openenvvm/internal/agent"
)

// hostLink is the control connection of the moment. There is none from a
// snapshot until the restore, and what is sent meanwhile waits for the next.
type hostLink struct {
	mu      sync.Mutex
	changed *sync.Cond
	conn    net.Conn
}

func newHostLink() *hostLink {
	h := &hostLink{}
	h.changed = sync.NewCond(&h.mu)
	return h
}

func (h *hostLink) attach(conn net.Conn) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.conn = conn
	h.changed.Broadcast()
}

func (h *hostLink) detach(conn net.Conn) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.conn == conn {
		h.conn = nil
	}
}

// send returns once a host has been sent the frame.
func (h *hostLink) send(kind agent.Kind, payload []byte) {
	for {
		h.mu.Lock()
		for h.conn == nil {
			h.changed.Wait()
		}
		conn := h.conn
		h.mu.Unlock()
		if agent.WriteFrame(conn, kind, payload) == nil {
			return
		}
		h.detach(conn)
	}
}

// pump sends all that comes from one of the command's pipes.
func (h *hostLink) pump(kind agent.Kind, pipe io.ReadCloser) {
	defer pipe.Close()
	buffer := make([]byte, agent.MaxFrame)
	for {
		n, err := pipe.Read(buffer)
		if err != nil {
			return
		}
		h.send(kind, buffer[:n])
	}
}
