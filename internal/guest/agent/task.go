package agent

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"sync"
)

// Task is work that an operator has a guest do, on a connection of its own. The
// host sends KindStdin and KindResize, and gets KindStdout, KindStderr and a last KindExit.
type Task struct {
	// Command is run as the image's is, with these additions.
	Command, Env     []string
	User, WorkingDir string
	// Terminal, if not nil, gives the command a terminal of that size.
	Terminal *Size

	// Read, in place of a command, names files to be written to the output as a tar.
	Read string
	// Write, in place of a command, names where the tar in the input is to be unpacked.
	Write string
}

// Size is that of a terminal.
type Size struct{ Rows, Columns uint16 }

// Begin makes conn the connection of a task.
func Begin(conn io.Writer, token string, task Task) error {
	payload := append([]byte(token), Encode(task)...)
	if len(payload) > MaxFrame {
		return fmt.Errorf("the command and its variables are over the limit of %d KiB", MaxFrame>>10)
	}
	return WriteFrame(conn, KindTask, payload)
}

// Follow passes a task's output on, and returns how it ended.
func Follow(conn io.Reader, stdout, stderr io.Writer) (Exit, error) {
	for {
		kind, payload, err := ReadFrame(conn)
		switch {
		case err != nil:
			return Exit{}, fmt.Errorf("lost the guest: %w", err)
		case kind == KindStdout:
			_, err = stdout.Write(payload)
		case kind == KindStderr:
			_, err = stderr.Write(payload)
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

func decodeExit(payload []byte) (exit Exit, err error) {
	if json.Unmarshal(payload, &exit) != nil || exit.Status < 0 || exit.Status > 255 {
		return Exit{}, errors.New("the guest's agent sent a malformed exit")
	}
	return exit, nil
}

// Sender writes whole frames from any goroutine.
type Sender struct {
	To io.Writer
	mu sync.Mutex
}

// Send writes one frame.
func (s *Sender) Send(kind Kind, payload []byte) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return WriteFrame(s.To, kind, payload)
}

// Stream returns a writer whose bytes go out as frames of a kind, none of them empty.
func (s *Sender) Stream(kind Kind) io.Writer { return stream{s, kind} }

type stream struct {
	sender *Sender
	kind   Kind
}

func (s stream) Write(p []byte) (written int, err error) {
	for written < len(p) && err == nil {
		end := min(written+MaxFrame, len(p))
		if err = s.sender.Send(s.kind, p[written:end]); err == nil {
			written = end
		}
	}
	return written, err
}
