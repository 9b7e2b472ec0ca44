package agent

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"github.com/openenvvm/openenvvm/internal/host/lifetime"
)

// Guest is what [Run] needs of a VM.
type Guest interface {
	// Open starts a task. The caller closes the connection.
	Open(context.Context, Task) (net.Conn, error)
	// Life ends when the guest does. A dead guest sends no TCP reset, so nothing else would end a wait for it.
	Life() context.Context
}

// Streams are a task's input and output. Any may be nil.
type Streams struct {
	// Feed writes the input, which ends when it returns. If it returns an error, the task is abandoned. Its context ends with the task.
	Feed           func(context.Context, Input) error
	Stdout, Stderr io.Writer
	// Reply gets the JSON of each KindReply.
	Reply func([]byte) error
}

// From returns a Feed that copies from r.
func From(r io.Reader) func(context.Context, Input) error {
	return func(_ context.Context, in Input) error {
		_, err := io.Copy(in, r)
		return err
	}
}

// Decoded returns a Reply that passes each message to use.
func Decoded[T any](use func(T) error) func([]byte) error {
	return func(payload []byte) error {
		var message T
		if json.Unmarshal(payload, &message) != nil {
			return errors.New("the guest's agent sent a malformed reply")
		}
		return use(message)
	}
}

// Only returns the one reply that a task should have given, or else the task's error.
func Only[T any](replies []T, err error) (reply T, _ error) {
	if err != nil {
		return reply, err
	} else if len(replies) != 1 {
		return reply, fmt.Errorf("the guest's agent sent %d replies in place of one", len(replies))
	}
	return replies[0], nil
}

// Input writes to a task's input. It is safe for concurrent use.
type Input struct{ out *Sender }

func (in Input) Write(data []byte) (int, error) {
	n, err := in.out.Stream(KindStdin).Write(data)
	if err != nil {
		err = fmt.Errorf("%w: %w", ErrLost, err)
	}
	return n, err
}

// End tells the task that no more input will come.
func (in Input) End() { _ = in.out.Send(KindStdin, nil) } // Run reports a broken connection

// Resize changes the size of the task's terminal.
func (in Input) Resize(size Size) { _ = in.out.Send(KindResize, Encode(size)) }

// Refusal is the error for a task that the guest could not do. A command that ran and failed is not one.
type Refusal struct{ Exit }

func (r *Refusal) Error() string { return "in the guest: " + r.Failure }

var (
	// ErrLost is the error for a task whose connection ended before its exit.
	ErrLost = errors.New("lost the guest")
	// ErrOverdue is the error for a guest that has not enforced a time-out.
	ErrOverdue = errors.New("the guest has not ended the command, although its time-out is long past; stop the VM or delete the session")
)

// killGrace is how long a guest may take to report a command's time-out. One that is paging can be slow.
const killGrace = time.Minute

// Run has a guest do a task, and returns how that ended. If ctx or the guest ends first, the error is its cause.
// A command that cannot be started is no error: its exit has a shell's status, and a Failure.
func Run(ctx context.Context, guest Guest, task Task, streams Streams) (Exit, error) {
	var feeding sync.WaitGroup
	defer feeding.Wait()
	ctx, cancel := lifetime.Within(ctx, guest.Life())
	defer cancel()
	ctx, abandon := context.WithCancelCause(ctx)
	defer abandon(nil)
	if task.Timeout > 0 {
		defer time.AfterFunc(task.Timeout+killGrace, func() { abandon(ErrOverdue) }).Stop()
	}
	conn, err := guest.Open(ctx, task)
	if err != nil {
		return Exit{}, cmp.Or(context.Cause(ctx), context.Cause(guest.Life()), err)
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	feeding.Go(func() {
		input := Input{&Sender{To: conn}}
		if streams.Feed != nil {
			// Ignore a failed write, since the guest's last frames will give a better error.
			if err := streams.Feed(ctx, input); err != nil && !errors.Is(err, ErrLost) {
				abandon(err)
				return
			}
		}
		input.End()
	})

	streams.Stdout, streams.Stderr = cmp.Or(streams.Stdout, io.Discard), cmp.Or(streams.Stderr, io.Discard)
	exit, err := streams.follow(conn)
	switch {
	case err != nil:
		err = cmp.Or(context.Cause(ctx), context.Cause(guest.Life()), err)
	case exit.Invalid, exit.Failure != "" && len(task.Command) == 0:
		err = &Refusal{exit}
	}
	return exit, err
}

// follow passes a task's output on until its exit.
func (s Streams) follow(conn io.Reader) (Exit, error) {
	for {
		kind, payload, err := ReadFrame(conn)
		switch {
		case err != nil:
			return Exit{}, fmt.Errorf("%w: %w", ErrLost, err)
		case kind == KindStdout:
			_, err = s.Stdout.Write(payload)
		case kind == KindStderr:
			_, err = s.Stderr.Write(payload)
		case kind == KindReply && s.Reply != nil:
			err = s.Reply(payload)
		case kind == KindReply:
		case kind == KindExit:
			return decodeExit(payload)
		default:
			err = fmt.Errorf("the guest's agent sent a frame of kind %d", kind)
		}
		if err != nil {
			return Exit{}, err
		}
	}
}
