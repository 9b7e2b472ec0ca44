package launch

import (
	"context"
	"errors"
	"io"

	"github.com/openenvvm/openenvvm/internal/guest/agent"
	"github.com/openenvvm/openenvvm/internal/vm"
)

// RunOnce boots a VM for one command that takes no input, and waits for no server.
func (l *Launcher) RunOnce(ctx context.Context, command []string, stdout, stderr io.Writer) (_ agent.Exit, err error) {
	guest, err := l.template.Boot(ctx, false, vm.Output{Stdout: io.Discard, Stderr: stderr})
	if err != nil {
		return agent.Exit{}, err
	}
	defer func() { err = errors.Join(err, guest.Close()) }()
	ctx, cancel := guest.WhileAlive(ctx)
	defer cancel()
	conn, err := guest.Open(ctx, agent.Task{Command: command})
	if err != nil {
		return agent.Exit{}, errors.Join(context.Cause(ctx), err)
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	if err := agent.WriteFrame(conn, agent.KindStdin, nil); err != nil {
		return agent.Exit{}, err
	}
	exit, err := agent.Follow(conn, stdout, stderr)
	if ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	return exit, err
}
