package docker

import (
	"context"
	"io"
	"time"

	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/pkg/stdcopy"
)

// Exec describes a command, in the terms of "docker exec -i".
type Exec struct {
	Command, Env     []string
	User, WorkingDir string
	Stdin            io.Reader
	Stdout, Stderr   io.Writer
}

// Exec runs a command in the container, and returns its exit status. If ctx ends, the command lives on.
func (c *Container) Exec(ctx context.Context, e Exec) (int, error) {
	api := c.engine.api
	created, err := api.ContainerExecCreate(ctx, c.id, container.ExecOptions{
		Cmd: e.Command, Env: e.Env, User: e.User, WorkingDir: e.WorkingDir, AttachStdin: true, AttachStdout: true, AttachStderr: true,
	})
	if err != nil {
		return 0, err
	}
	streams, err := api.ContainerExecAttach(ctx, created.ID, container.ExecAttachOptions{})
	if err != nil {
		return 0, err
	}
	defer streams.Close()
	defer context.AfterFunc(ctx, streams.Close)()
	go func() {
		_, _ = io.Copy(streams.Conn, e.Stdin) // the command need not read it
		_ = streams.CloseWrite()
	}()
	if _, err := stdcopy.StdCopy(e.Stdout, e.Stderr, streams.Reader); err != nil {
		return 0, err
	}
	// The streams may end a moment before the engine has the status.
	for ; ; time.Sleep(10 * time.Millisecond) {
		if state, err := api.ContainerExecInspect(ctx, created.ID); err != nil || !state.Running {
			return state.ExitCode, err
		}
	}
}
