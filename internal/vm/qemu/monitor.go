//go:build linux

package qemu

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"

	"golang.org/x/sys/unix"
)

type object = map[string]any

// monitor speaks QMP. It uses a socket pair, so that there is no path to wait
// for or to protect, and it passes descriptors; QMP libraries do neither.
type monitor struct {
	conn *net.UnixConn
	// messages has the replies, and the end of a migration. It is closed when QEMU has gone.
	messages chan message
	// migration is the status with which a migration ended.
	migration string
}

type message struct {
	Return json.RawMessage
	Error  *struct{ Desc string }
	Event  string
	Data   struct{ Status, Reason string }
}

// newMonitor returns a monitor and the end of its socket that QEMU gets.
func newMonitor(diskFailed func(reason string)) (*monitor, *os.File, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, err
	}
	ours, theirs := os.NewFile(uintptr(pair[0]), "qmp"), os.NewFile(uintptr(pair[1]), "qmp")
	defer ours.Close()
	conn, err := net.FileConn(ours)
	if err != nil {
		return nil, nil, errors.Join(err, theirs.Close())
	}
	// There is room for one command's reply and its migration's end, which nobody may be left to take.
	m := &monitor{conn: conn.(*net.UnixConn), messages: make(chan message, 2)}
	go m.receive(diskFailed)
	return m, theirs, nil
}

func (m *monitor) receive(diskFailed func(reason string)) {
	defer close(m.messages)
	for in := json.NewDecoder(m.conn); ; {
		var got message
		switch err := in.Decode(&got); {
		case err != nil:
			return
		case got.Event == "BLOCK_IO_ERROR":
			diskFailed(got.Data.Reason)
		case got.Return != nil, got.Error != nil, got.Event == "MIGRATION" && (got.Data.Status == "completed" || got.Data.Status == "failed"):
			select {
			case m.messages <- got:
			default:
				return // QEMU has answered what it was not asked
			}
		}
	}
}

// execute runs one command, and sends file with it if that is not nil.
func (m *monitor) execute(ctx context.Context, command string, arguments object, file *os.File) error {
	request, err := json.Marshal(struct {
		Execute   string `json:"execute"`
		Arguments object `json:"arguments,omitempty"`
	}{command, arguments})
	if err != nil {
		return err
	}
	var rights []byte
	if file != nil {
		rights = unix.UnixRights(int(file.Fd()))
	}
	if _, _, err = m.conn.WriteMsgUnix(request, rights, nil); err == nil {
		err = m.await(ctx, func(got message) bool { return got.Return != nil })
	}
	if err != nil {
		return fmt.Errorf("QEMU's %s: %w", command, err)
	}
	return nil
}

func (m *monitor) awaitMigration(ctx context.Context) error {
	ended := func(message) bool { return m.migration != "" }
	if !ended(message{}) {
		if err := m.await(ctx, ended); err != nil {
			return fmt.Errorf("moving QEMU's state: %w", err)
		}
	}
	if m.migration == "failed" {
		return errors.New("QEMU could not move its state")
	}
	return nil
}

// await reads messages until one is wanted, or is an error.
func (m *monitor) await(ctx context.Context, wanted func(message) bool) error {
	defer context.AfterFunc(ctx, func() { _ = m.conn.Close() })()
	for {
		got, open := <-m.messages
		switch {
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case !open:
			return errors.New("QEMU has gone")
		case got.Error != nil:
			return errors.New(got.Error.Desc)
		case got.Event == "MIGRATION":
			m.migration = got.Data.Status
		}
		if wanted(got) {
			return nil
		}
	}
}
