//go:build linux

package guest

import (
	"cmp"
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
	"github.com/openenvvm/openenvvm/internal/guest/first"
)

func (s *server) execute(task agent.Task, conn net.Conn, out *agent.Sender) agent.Exit {
	process := s.spec
	process.Command = task.Command
	process.User, process.WorkingDir = cmp.Or(task.User, process.User), cmp.Or(task.WorkingDir, process.WorkingDir)
	process.Env = withDefaults(task.Env, slices.DeleteFunc(slices.Clone(process.Env), func(entry string) bool { return !strings.Contains(entry, "=") })...)
	if task.Terminal != nil {
		process.Env = withDefaults(process.Env, "TERM=xterm")
	}
	ours, theirs, err := newStreams(task.Terminal)
	var pid int
	var ended <-chan unix.WaitStatus
	if err == nil {
		pid, ended, err = s.container.spawn(process, theirs, task.Terminal != nil)
	}
	closeAll(theirs[:])
	if err != nil {
		closeAll(ours[:])
		return failedToStart(err)
	}
	defer ours[0].Close()

	terminal, outputs := ours[0], map[agent.Kind]*os.File{agent.KindStdout: ours[1]}
	if task.Terminal == nil {
		terminal, outputs[agent.KindStderr] = nil, ours[2]
	}
	var pumps sync.WaitGroup
	for kind, output := range outputs {
		pumps.Go(func() { pump(out.Stream(kind), output) })
	}
	defer pumps.Wait()
	for _, output := range outputs {
		defer output.SetReadDeadline(time.Unix(1, 0)) //nolint:errcheck // one that has ended is closed
	}

	hungUp := make(chan error, 1)
	go func() { hungUp <- receive(conn, ours[0], terminal) }()
	var late <-chan time.Time
	if task.Timeout > 0 {
		late = time.After(task.Timeout)
	}
	select {
	case <-hungUp:
		_ = unix.Kill(-pid, unix.SIGHUP)
		return agent.Exit{}
	case <-late:
		_ = unix.Kill(-pid, unix.SIGKILL)
		return agent.Exit{Status: first.Status(<-ended), TimedOut: true}
	case status := <-ended:
		return agent.Exit{Status: first.Status(status)}
	}
}

// pump passes a stream on until its deadline, and then what is in it. A process that the command left in the
// background may still write to it, and would die if it were closed, so the rest is read and thrown away.
func pump(to io.Writer, from *os.File) {
	if _, err := io.Copy(to, from); errors.Is(err, os.ErrDeadlineExceeded) {
		_ = control(from, func(fd int) error {
			const largestPipe = 1 << 20
			buffer := make([]byte, 32<<10)
			for left := largestPipe; left > 0; {
				n, err := unix.Read(fd, buffer)
				if n <= 0 {
					return err
				}
				_, _ = to.Write(buffer[:n])
				left -= n
			}
			return nil
		})
	}
	go func() {
		defer from.Close()
		_ = from.SetReadDeadline(time.Time{})
		for buffer := make([]byte, 4<<10); ; {
			if _, err := from.Read(buffer); errors.Is(err, os.ErrDeadlineExceeded) {
				_ = from.SetReadDeadline(time.Time{})
			} else if err != nil {
				return
			}
		}
	}()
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
