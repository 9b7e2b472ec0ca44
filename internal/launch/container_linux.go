package launch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"time"

	cerrdefs "github.com/containerd/errdefs"

	"github.com/openenvvm/openenvvm/internal/docker"
	"github.com/openenvvm/openenvvm/internal/openenv"
)

// ErrNoContainer says that the package cannot be compared with Docker here.
var ErrNoContainer = errors.New("it cannot be run in Docker here")

// StartContainer runs the image that the package was made from, with the same
// command, variables and volumes as a VM gets. The caller closes the container.
func (l *Launcher) StartContainer(ctx context.Context, engine *docker.Engine) (*docker.Container, error) {
	policy, _ := l.options.Policy(l.Bundle.Metadata) // New has checked it
	c, err := engine.Run(ctx, docker.Run{
		Image: l.Bundle.Metadata.Image.ID, Command: l.options.Command, Env: l.options.Env, Volumes: l.options.Volumes, Offline: policy.Offline(),
	})
	if cerrdefs.IsNotFound(err) || l.Bundle.Legacy {
		return nil, fmt.Errorf("%w, as the engine does not have the package's image; give its source instead", ErrNoContainer)
	}
	return c, err
}

// AwaitContainer returns a client for a container's server, once that answers
// on port. If port is zero, the likeliest listener is taken.
func (l *Launcher) AwaitContainer(ctx context.Context, c *docker.Container, port uint16) (*openenv.Client, error) {
	timeout := cmp.Or(l.options.BootTimeout, defaultIdleTimeout)
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, fmt.Errorf("the server never listened: nothing answered within %v", timeout))
	defer cancel()
	for wasLocal := false; ; {
		// One that has just exited is not found either.
		if wasLocal = wasLocal || c.IsLocal(); wasLocal {
			if client := findServer(ctx, c, port); client != nil {
				return client, nil
			}
		}
		select {
		case <-c.Life().Done():
			return nil, context.Cause(c.Life())
		case <-ctx.Done():
			if !wasLocal {
				return nil, fmt.Errorf("%w, as the engine's containers are on another machine", ErrNoContainer)
			}
			return nil, context.Cause(ctx)
		case <-time.After(lookInterval):
		}
	}
}

func findServer(ctx context.Context, c *docker.Container, port uint16) *openenv.Client {
	for _, listener := range c.Listeners() {
		if port != 0 && listener.Port() != port {
			continue
		}
		client := openenv.NewDialClient(func(ctx context.Context) (net.Conn, error) { return c.Dial(ctx, listener) })
		asking, cancel := context.WithTimeout(ctx, 10*time.Second)
		status, _, err := client.Do(asking, http.MethodGet, "/health", "")
		cancel()
		if err == nil && (status == http.StatusOK || port != 0 && status < http.StatusInternalServerError) {
			return client
		}
		client.Close()
	}
	return nil
}
