package doctor

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"

	"github.com/openenvvm/openenvvm/internal/guest/agent"
	"github.com/openenvvm/openenvvm/internal/text/terminal"
	"github.com/openenvvm/openenvvm/internal/vm"
)

const sampleSize = 1 << 20

// sample is a file of random data, which a guest can have only if it was given it.
type sample struct {
	path string
	data []byte
}

func newSample(path string) sample {
	s := sample{path, make([]byte, sampleSize)}
	rand.Read(s.data)
	return s
}

func (s sample) put(ctx context.Context, guest *vm.VM) error {
	return withFile(ctx, guest, agent.File{Path: s.path, Put: true}, s.send)
}

// check reads the sample from where it is stored, and not from the guest's page cache.
func (s sample) check(ctx context.Context, guest *vm.VM) error {
	return withFile(ctx, guest, agent.File{Path: s.path, Uncached: true}, s.receive)
}

func withFile(ctx context.Context, guest *vm.VM, file agent.File, use func(io.ReadWriter) error) error {
	ctx, cancel := guest.WhileAlive(ctx)
	defer cancel()
	conn, err := guest.Open(ctx, agent.Task{File: &file})
	if err == nil {
		defer conn.Close()
		defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
		err = use(conn)
	}
	if err != nil {
		return guest.WithLastWords(fmt.Errorf("%s: %w", file.Path, cmp.Or(context.Cause(ctx), err)))
	}
	return nil
}

func (s sample) send(conn io.ReadWriter) error {
	out := &agent.Sender{To: conn}
	if _, err := out.Stream(agent.KindStdin).Write(s.data); err != nil {
		return err
	}
	if err := out.Send(agent.KindStdin, nil); err != nil {
		return err
	}
	return follow(conn, io.Discard)
}

func (s sample) receive(conn io.ReadWriter) error {
	if _, exit, err := agent.AwaitContent(conn); err != nil {
		return err
	} else if exit != nil {
		return refusal(*exit)
	}
	rest := expected(s.data)
	if err := follow(conn, &rest); err != nil {
		return err
	} else if len(rest) > 0 {
		return fmt.Errorf("it lacks the last %d of the bytes that were written", len(rest))
	}
	return nil
}

func follow(conn io.Reader, to io.Writer) error {
	exit, err := agent.Follow(conn, to, io.Discard)
	if err == nil && (exit.Status != 0 || exit.Failure != "") {
		return refusal(exit)
	}
	return err
}

func refusal(exit agent.Exit) error {
	return fmt.Errorf("the guest's agent failed with status %d: %.500s", exit.Status, terminal.OneLine(exit.Failure))
}

// expected is the bytes that have yet to come. It takes no others, so a guest cannot fill the host's memory.
type expected []byte

func (e *expected) Write(p []byte) (int, error) {
	rest, found := bytes.CutPrefix(*e, p)
	if !found {
		return 0, errors.New("it differs from what was written")
	}
	*e = rest
	return len(p), nil
}
