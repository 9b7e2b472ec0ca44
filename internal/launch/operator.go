package launch

import (
	"context"
	"net"

	"github.com/openenvvm/openenvvm/internal/guest/agent"
)

// OpenTask starts a task in a guest. The caller closes the connection.
type OpenTask func(context.Context, agent.Task) (net.Conn, error)

// Operator is how a user gets into a VM whose server has not started. Any field may be empty.
type Operator struct {
	// Offer lets exec reach a VM that is booting, until withdraw is called.
	Offer func(OpenTask) (withdraw func())
	// ExecCommand opens a shell in that VM, and ShellCommand in a new one that runs no server.
	ExecCommand, ShellCommand string
}
