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

	"github.com/openenvvm/openenvvm/internal/guest/agent"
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
func startCommand(process agent.Spec, host *hostLink, children *children) *command {
	c := &command{}
	var pumps sync.WaitGroup
	var streams [3]*os.File
	var ended <-chan unix.WaitStatus
	var err error
	defer closeAll(streams[:])
	for i, kind := range []agent.Kind{agent.KindStdout, agent.KindStderr} {
		var reader *os.File
		if reader, streams[1+i], err = os.Pipe(); err != nil {
			break
		}
		c.outlets = append(c.outlets, &outlet{host: host, kind: kind, pipe: reader})
		pumps.Go(c.outlets[i].pump)
	}
	if err == nil {
		c.stopSignal, err = parseSignal(process.StopSignal)
	}
	if err == nil {
		streams[0], err = os.OpenFile(os.DevNull, os.O_RDWR, 0)
	}
	if err == nil {
		c.pid, ended, err = children.start(func() (int, error) { return spawn(process, streams, false) })
	}

	go func() {
		var exit agent.Exit
		if err == nil {
			exit = c.finish(<-ended)
		} else {
			exit = failedToStart(err)
		}
		// As in a container, the rest end with the command. That closes the pipes.
		_ = unix.Kill(-1, unix.SIGKILL)
		pumps.Wait()
		host.send(agent.KindExit, agent.Encode(exit))
	}()
	return c
}

func failedToStart(err error) agent.Exit {
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		return agent.Exit{Status: statusNotFound, Failure: err.Error()}
	}
	return agent.Exit{Status: statusCannotRun, Failure: err.Error()}
}

func exitOf(status unix.WaitStatus) agent.Exit {
	if status.Signaled() {
		return agent.Exit{Status: 128 + int(status.Signal())}
	}
	return agent.Exit{Status: status.ExitStatus()}
}

func (c *command) finish(status unix.WaitStatus) agent.Exit {
	exit := exitOf(status)
	exit.OutOfMemory = exit.Status != 0 && procNumber("/proc/vmstat", "oom_kill ") > 0

	// "sh -c" dies of the stop signal without passing it on, so its children get
	// it now. The host ends the VM if they take too long.
	if c.stopping.Load() && unix.Kill(-c.pid, c.stopSignal) == nil {
		for unix.Kill(-c.pid, 0) == nil {
			time.Sleep(5 * time.Millisecond)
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
