// Package doctor examines a machine for what VMs need, and installs Firecracker.
package doctor

import (
	"context"
	"fmt"

	"github.com/openenvvm/openenvvm/internal/docker"
	"github.com/openenvvm/openenvvm/internal/text/report"
)

// Check is one finding. It fails only if no VM can run, or as a step of [Boot].
type Check struct {
	Name    string        `json:"name"`
	Status  report.Status `json:"status"`
	Message string        `json:"message"`
	Remedy  string        `json:"remedy,omitempty"`
	// Seconds is how long a step of [Boot] took.
	Seconds float64 `json:"duration_s,omitempty"`
}

// Failed reports a check that is worse than a warning.
func (c Check) Failed() bool { return c.Status == report.Fail }

// Examine runs every check.
func Examine(ctx context.Context) []Check {
	return append([]Check{checkDocker(ctx)}, examineHost(ctx)...)
}

func checkDocker(ctx context.Context) Check {
	const name, remedy = "docker", "Only building a Dockerfile needs it, and comparing with a container. Install and start Docker 20.10 or later, or Podman."
	engine, err := docker.Connect(ctx)
	if err != nil {
		return warned(name, err.Error(), remedy)
	}
	defer engine.Close()
	if engine.Podman {
		return passed(name, "Podman %s answers; it builds without BuildKit's newer syntax", engine.Version)
	}
	var major int
	if _, unreadable := fmt.Sscanf(engine.Version, "%d.", &major); unreadable == nil && major < 20 {
		return warned(name, fmt.Sprintf("the engine's version is %q, and builds need BuildKit", engine.Version), remedy)
	}
	return passed(name, "engine %s answers", engine.Version)
}

func passed(name, format string, args ...any) Check {
	return Check{Name: name, Status: report.Pass, Message: fmt.Sprintf(format, args...)}
}

func warned(name, message, remedy string) Check {
	return Check{Name: name, Status: report.Warn, Message: message, Remedy: remedy}
}

func failed(name, message, remedy string) Check {
	return Check{Name: name, Status: report.Fail, Message: message, Remedy: remedy}
}
