package main

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"os"
	"os/signal"
	"syscall"

	"golang.org/x/term"

	"github.com/openenvvm/openenvvm/internal/guest/agent"
	"github.com/openenvvm/openenvvm/internal/guest/archive"
	"github.com/openenvvm/openenvvm/internal/host/owner"
	"github.com/openenvvm/openenvvm/internal/text/terminal"
	"github.com/openenvvm/openenvvm/internal/vm"
)

// withTask starts a task in an item's guest, and calls use with its connection.
func withTask(ctx context.Context, a *app, id string, task agent.Task, use func(net.Conn) error) error {
	run := func(ctx context.Context, open func(context.Context, agent.Task) (net.Conn, error)) error {
		conn, err := open(ctx, task)
		if err != nil {
			return err
		}
		defer conn.Close()
		defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
		return use(conn)
	}
	it, err := findItem(ctx, id)
	switch {
	case err != nil:
		return err
	case it.kept == nil:
		return run(ctx, it.Open)
	case task.Write != "":
		return errors.New("an episode that was kept cannot be changed")
	}
	gainPrivileges()
	return it.kept.Visit(ctx, a.log, func(guest *vm.VM) error {
		ctx, cancel := guest.WhileAlive(ctx)
		defer cancel()
		if err := run(ctx, guest.Open); err != nil {
			return cmp.Or(context.Cause(ctx), err)
		}
		return nil
	})
}

// statusTimedOut is that of timeout(1).
const statusTimedOut = 124

// printResult prints a command's end as the pool's API gives it.
func printResult(conn net.Conn) error {
	var output agent.Capture
	exit, err := agent.Follow(conn, &output.Stdout, &output.Stderr)
	switch {
	case err != nil:
		return err
	case exit.Invalid:
		return errors.New("in the guest: " + exit.Failure)
	case exit.Failure != "":
		_, _ = output.Stderr.Write([]byte(exit.Failure + "\n"))
	}
	return printJSON(output.Result(exit))
}

// follow passes a task's output on, and gives its end as an error.
func follow(conn net.Conn, stdout, stderr io.Writer) error {
	exit, err := agent.Follow(conn, stdout, stderr)
	switch {
	case err != nil:
		return err
	case exit.Failure != "":
		return statusError{errors.New("in the guest: " + exit.Failure), max(exit.Status, 1)}
	case exit.TimedOut:
		return statusError{errors.New("the command was killed, as it outlasted --timeout"), statusTimedOut}
	case exit.Status != 0:
		return quietStatus(exit.Status)
	}
	return nil
}

// guarded keeps a guest's bytes from commanding a terminal. A pipe or a file gets them as they are.
func guarded(file *os.File) io.Writer {
	if term.IsTerminal(int(file.Fd())) {
		return &terminal.Interactive{To: file}
	}
	return file
}

func execute(ctx context.Context, a *app, id string, task agent.Task, flags execFlags) error {
	return withTask(ctx, a, id, flags.withTerminal(task), func(conn net.Conn) error { return connectStreams(conn, flags) })
}

func (f execFlags) withTerminal(task agent.Task) agent.Task {
	if f.tty {
		task.Terminal = new(terminalSize())
	}
	return task
}

// connectStreams joins a command to this process's streams, and gives its end as an error.
func connectStreams(conn net.Conn, flags execFlags) error {
	out := &agent.Sender{To: conn}
	if flags.tty && flags.interactive {
		if before, err := term.MakeRaw(int(os.Stdin.Fd())); err == nil {
			defer term.Restore(int(os.Stdin.Fd()), before) //nolint:errcheck // the terminal has gone
		}
	}
	resized := make(chan os.Signal, 1)
	signal.Notify(resized, syscall.SIGWINCH)
	go func() {
		for range resized {
			_ = out.Send(agent.KindResize, agent.Encode(terminalSize()))
		}
	}()
	go func() {
		if flags.interactive {
			_, _ = io.Copy(out.Stream(agent.KindStdin), os.Stdin)
		}
		_ = out.Send(agent.KindStdin, nil)
	}()
	if flags.json {
		return printResult(conn)
	}
	return follow(conn, guarded(os.Stdout), guarded(os.Stderr))
}

func terminalSize() agent.Size {
	columns, rows, _ := term.GetSize(int(os.Stdout.Fd()))
	return agent.Size{Rows: uint16(cmp.Or(max(rows, 0), 24)), Columns: uint16(cmp.Or(max(columns, 0), 80))}
}

func copyOut(ctx context.Context, a *app, id, source, target string) error {
	return withTask(ctx, a, id, agent.Task{Read: source}, func(conn net.Conn) error {
		if target == "-" {
			return follow(conn, guarded(os.Stdout), io.Discard)
		}
		files, feed := io.Pipe()
		defer files.Close()
		go func() { feed.CloseWithError(follow(conn, feed, io.Discard)) }()
		written, err := archive.Unpack(files, source, target)
		for _, path := range written {
			owner.Give(path)
		}
		if err == nil {
			_, err = io.Copy(io.Discard, files) // a tar can end early and still look whole
		}
		return err
	})
}

func copyIn(ctx context.Context, a *app, id, source, target string) error {
	if _, err := os.Lstat(source); err != nil && source != "-" {
		return err
	}
	return withTask(ctx, a, id, agent.Task{Write: target}, func(conn net.Conn) error {
		out, packed := &agent.Sender{To: conn}, make(chan error, 1)
		go func() {
			var err error
			if source == "-" {
				_, err = io.Copy(out.Stream(agent.KindStdin), os.Stdin)
			} else {
				err = archive.Pack(out.Stream(agent.KindStdin), source)
			}
			packed <- err
			_ = out.Send(agent.KindStdin, nil)
		}()
		if err := follow(conn, io.Discard, io.Discard); err != nil && len(packed) == 0 {
			return err
		} else if failure := <-packed; failure != nil || err != nil {
			return cmp.Or(failure, err)
		}
		return nil
	})
}
