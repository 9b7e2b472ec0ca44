//go:build linux

package guest

import (
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/openenvvm/openenvvm/internal/agent"
)

// The statuses that a shell, and Docker, give a command that never started.
const (
	statusCannotRun = 126
	statusNotFound  = 127
)

// command is the image's command, once started.
type command struct {
	pid        int
	stopSignal unix.Signal
	stopping   atomic.Bool
	outlets    []*outlet
}

// startCommand starts the process, and reports its output and its end to host.
func startCommand(process agent.Spec, host *hostLink) *command {
	c := &command{}
	var pumps sync.WaitGroup
	var streams [2]*os.File
	var err error
	for i, kind := range []agent.Kind{agent.KindStdout, agent.KindStderr} {
		var reader *os.File
		if reader, streams[i], err = os.Pipe(); err != nil {
			break
		}
		defer streams[i].Close()
		c.outlets = append(c.outlets, &outlet{host: host, kind: kind, pipe: reader})
		pumps.Go(c.outlets[i].pump)
	}
	if err == nil {
		c.stopSignal, err = parseSignal(process.StopSignal)
	}
	if err == nil {
		c.pid, err = spawn(process, streams[0], streams[1])
	}

	go func() {
		var exit agent.Exit
		switch {
		case err == nil:
			exit = c.wait()
		case errors.Is(err, exec.ErrNotFound), errors.Is(err, fs.ErrNotExist):
			exit = agent.Exit{Status: statusNotFound, Failure: err.Error()}
		default:
			exit = agent.Exit{Status: statusCannotRun, Failure: err.Error()}
		}
		// As in a container, the rest end with the command. That closes the pipes.
		_ = unix.Kill(-1, unix.SIGKILL)
		pumps.Wait()
		host.send(agent.KindExit, agent.Encode(exit))
	}()
	return c
}

// wait reaps every orphan until the command itself has ended.
func (c *command) wait() agent.Exit {
	var status unix.WaitStatus
	for {
		if pid, _ := unix.Wait4(-1, &status, 0, nil); pid == c.pid {
			break
		}
	}
	exit := agent.Exit{Status: status.ExitStatus()}
	if status.Signaled() {
		exit.Status = 128 + int(status.Signal())
	}
	exit.OutOfMemory = exit.Status != 0 && procNumber("/proc/vmstat", "oom_kill ") > 0

	// "sh -c" dies of the stop signal without passing it on, so its children get
	// it now. The host ends the VM if they take too long.
	if c.stopping.Load() && unix.Kill(-c.pid, c.stopSignal) == nil {
		for unix.Kill(-c.pid, 0) == nil {
			if pid, _ := unix.Wait4(-1, nil, unix.WNOHANG, nil); pid <= 0 {
				time.Sleep(5 * time.Millisecond)
			}
		}
	}
	return exit
}

func (c *command) stop() {
	if c.pid > 0 {
		c.stopping.Store(true)
		_ = unix.Kill(c.pid, c.stopSignal) // it may have just ended
	}
}
