//go:build linux

package guest

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/openenvvm/openenvvm/internal/guest/agent"
	"github.com/openenvvm/openenvvm/internal/guest/archive"
)

// lastOutput is how long a command's output is waited for after its end, since a daemon that it started may hold the pipe.
const lastOutput = 2 * time.Second

// runTask does one of an operator's tasks.
func (s *server) runTask(conn net.Conn, payload []byte) {
	var task agent.Task
	out := &agent.Sender{To: conn}
	var exit agent.Exit
	err := json.Unmarshal(payload, &task)
	switch {
	case err != nil:
	case task.Read != "":
		err = s.container.enter(func() error { return archive.Pack(out.Stream(agent.KindStdout), task.Read) })
	case task.Write != "":
		input, feed := io.Pipe()
		go func() { feed.CloseWithError(receive(conn, feed, nil)) }()
		err = s.container.enter(func() error { _, err := archive.Unpack(input, "", task.Write); return err })
		_ = input.Close()
	case len(task.Command) > 0:
		exit = s.execute(task, conn, out)
	}
	if err != nil {
		exit = agent.Exit{Status: 1, Failure: err.Error()}
	}
	_ = out.Send(agent.KindExit, agent.Encode(exit))
	// Closing with input unread would reset the connection, and could lose the exit.
	_, _ = io.Copy(io.Discard, conn)
}

// receive passes the host's input on until the connection ends. An empty frame ends the input.
func receive(conn io.Reader, input io.WriteCloser, terminal *os.File) error {
	for {
		kind, payload, err := agent.ReadFrame(conn)
		var size agent.Size
		switch {
		case err != nil:
			return io.ErrUnexpectedEOF
		case kind == agent.KindResize && terminal != nil && json.Unmarshal(payload, &size) == nil:
			_ = resize(terminal, size)
		case kind == agent.KindStdin && len(payload) > 0:
			_, _ = input.Write(payload) // the command need not read it
		case kind == agent.KindStdin && terminal == nil:
			_ = input.Close()
		}
	}
}

func (s *server) execute(task agent.Task, conn net.Conn, out *agent.Sender) agent.Exit {
	process := s.spec
	process.Command = task.Command
	process.User, process.WorkingDir = cmp.Or(task.User, process.User), cmp.Or(task.WorkingDir, process.WorkingDir)
	process.Env = withDefaults(task.Env, slices.DeleteFunc(slices.Clone(process.Env), func(entry string) bool { return !strings.Contains(entry, "=") })...)
	if task.Terminal != nil {
		process.Env = withDefaults(process.Env, "TERM=xterm")
	}
	ours, theirs, err := newStreams(task.Terminal)
	defer closeAll(ours[:])
	var pid int
	var ended <-chan unix.WaitStatus
	if err == nil {
		pid, ended, err = s.container.spawn(process, theirs, task.Terminal != nil)
	}
	if closeAll(theirs[:]); err != nil {
		return failedToStart(err)
	}

	var pumps sync.WaitGroup
	pumps.Go(func() { _, _ = io.Copy(out.Stream(agent.KindStdout), ours[1]) })
	terminal := ours[0]
	if task.Terminal == nil {
		terminal = nil
		pumps.Go(func() { _, _ = io.Copy(out.Stream(agent.KindStderr), ours[2]) })
	}
	hungUp := make(chan error, 1)
	go func() { hungUp <- receive(conn, ours[0], terminal) }()
	select {
	case <-hungUp:
		_ = unix.Kill(-pid, unix.SIGHUP)
		return agent.Exit{}
	case status := <-ended:
		for _, file := range ours[1:] {
			defer drainThenClose(file)()
		}
		pumps.Wait()
		return exitOf(status)
	}
}

// drainThenClose closes a stream once it has been found empty, so that a slow reader loses nothing.
func drainThenClose(file *os.File) (stop func()) {
	ticker, stopped := time.NewTicker(lastOutput), make(chan struct{})
	go func() {
		defer ticker.Stop()
		for {
			select {
			case <-stopped:
				return
			case <-ticker.C:
			}
			var unread int
			_ = control(file, func(fd int) (err error) { unread, err = unix.IoctlGetInt(fd, unix.TIOCINQ); return err })
			if unread == 0 {
				_ = file.Close()
			}
		}
	}()
	return func() { close(stopped) }
}

// newStreams returns both ends of a command's three streams: pipes, or one terminal.
func newStreams(size *agent.Size) (ours, theirs [3]*os.File, err error) {
	if size == nil {
		var errs [3]error
		theirs[0], ours[0], errs[0] = os.Pipe()
		ours[1], theirs[1], errs[1] = os.Pipe()
		ours[2], theirs[2], errs[2] = os.Pipe()
		return ours, theirs, errors.Join(errs[:]...)
	}
	master, err := os.OpenFile("/dev/pts/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	if err != nil {
		return ours, theirs, err
	}
	var terminal *os.File
	err = control(master, func(fd int) error {
		number, err := unix.IoctlGetInt(fd, unix.TIOCGPTN)
		if err = cmp.Or(err, unix.IoctlSetPointerInt(fd, unix.TIOCSPTLCK, 0)); err == nil {
			terminal, err = os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0)
		}
		return err
	})
	return [3]*os.File{master, master, master}, [3]*os.File{terminal, terminal, terminal}, cmp.Or(err, resize(master, *size))
}

func resize(terminal *os.File, size agent.Size) error {
	return control(terminal, func(fd int) error {
		return unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &unix.Winsize{Row: size.Rows, Col: size.Columns})
	})
}

// control avoids Fd, after which a read could no longer be interrupted.
func control(file *os.File, f func(fd int) error) (result error) {
	raw, err := file.SyscallConn()
	if err != nil {
		return err
	}
	return cmp.Or(raw.Control(func(fd uintptr) { result = f(int(fd)) }), result)
}

func closeAll(files []*os.File) {
	for _, file := range files {
		_ = file.Close() // it may be nil, or there twice
	}
}
