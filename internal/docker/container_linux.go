package docker

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"

	"github.com/openenvvm/openenvvm/internal/network"
)

// IsLocal reports whether the container is a process of this machine, as Listeners and Dial need.
func (c *Container) IsLocal() bool {
	mounts, _ := os.ReadFile(fmt.Sprintf("/proc/%d/mountinfo", c.PID))
	return strings.Contains(string(mounts), c.id)
}

// Listeners returns the container's TCP sockets that listen.
func (c *Container) Listeners() []netip.AddrPort {
	return network.ReadSockets(fmt.Sprintf("/proc/%d/net", c.PID)).Listeners
}

// Dial connects to a listener from inside the container's network, which works
// on an engine with no bridge and exposes nothing. It needs root.
func (c *Container) Dial(ctx context.Context, listener netip.AddrPort) (net.Conn, error) {
	if c.life.Err() != nil {
		return nil, context.Cause(c.life) // its process id may be another's by now
	}
	return network.DialInside(ctx, c.PID, listener)
}
