//go:build linux

package guest

import (
	"encoding/gob"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime/debug"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/openenvvm/openenvvm/internal/guest/proc"
)

// firstProcessName is that of the image's PID 1, which does what the init of "docker run --init" does.
const firstProcessName = "openenvvm-init"

// firstOrder is what the agent tells the first process.
type firstOrder struct {
	Launch     launch
	StopSignal unix.Signal
	NoInit     bool
}

func runFirstProcess() {
	const ordersDescriptor = 3
	syscall.CloseOnExec(ordersDescriptor)
	orders := os.NewFile(ordersDescriptor, "orders")
	var order firstOrder
	if gob.NewDecoder(orders).Decode(&order) != nil {
		return // the agent has given up, and says why
	}
	signals := make(chan os.Signal, 64)
	signal.Notify(signals)
	command, err := order.start()
	if err != nil {
		errno := syscall.EIO
		errors.As(err, &errno)
		_ = gob.NewEncoder(orders).Encode(errno) // there is nobody else to tell
		return
	}
	_ = orders.Close()
	debug.FreeOSMemory()
	os.Exit(supervise(command, order.StopSignal, signals))
}

// start takes on the image's root, variables and user, and starts the command. With NoInit it becomes the command.
func (o firstOrder) start() (pid int, err error) {
	l := o.Launch
	var groups []int
	for _, group := range l.Credential.Groups {
		groups = append(groups, int(group))
	}
	err = errors.Join(
		unix.Chroot("."), os.Chdir(l.Dir), showEnvironment(l.Env), os.WriteFile("/proc/self/comm", []byte(firstProcessName), 0),
		syscall.Setgroups(groups), syscall.Setgid(int(l.Credential.Gid)), syscall.Setuid(int(l.Credential.Uid)),
		// A change of user closes /proc/1 to that user.
		unix.Prctl(unix.PR_SET_DUMPABLE, 1, 0, 0, 0),
	)
	if err != nil {
		return 0, err
	}
	if o.NoInit {
		return 0, syscall.Exec(l.Program, l.Args, l.Env)
	}
	return syscall.ForkExec(l.Program, l.Args, &syscall.ProcAttr{Env: l.Env, Files: []uintptr{0, 1, 2}, Sys: &syscall.SysProcAttr{Setsid: true}})
}

// supervise passes signals on to the command and reaps orphans, until it can return the command's status.
func supervise(command int, stopSignal unix.Signal, signals <-chan os.Signal) int {
	stopping := false
	for {
		switch received := (<-signals).(unix.Signal); received {
		case unix.SIGCHLD, unix.SIGURG: // Go's runtime sends itself the second
		default:
			stopping = stopping || received == stopSignal
			_ = unix.Kill(command, received) // it may have just ended
		}
		status, ended := reap(command)
		if !ended {
			continue
		}
		// "sh -c" dies of the stop signal without passing it on, so its children get
		// it now. The host ends the VM if they take too long.
		if stopping && unix.Kill(-command, stopSignal) == nil {
			for ; unix.Kill(-command, 0) == nil; reap(command) {
				time.Sleep(5 * time.Millisecond)
			}
		}
		return exitOf(status).Status
	}
}

// reap collects every child that has ended, and tells whether the command was one.
func reap(command int) (commandStatus unix.WaitStatus, ended bool) {
	for {
		var status unix.WaitStatus
		pid, _ := unix.Wait4(-1, &status, unix.WNOHANG, nil)
		if pid <= 0 {
			return commandStatus, ended
		} else if pid == command {
			commandStatus, ended = status, true
		}
	}
}

func libraryPath() string { return "LD_LIBRARY_PATH=" + os.Getenv("LD_LIBRARY_PATH") }

// placeholders returns variables that take as many bytes as env, for showEnvironment to overwrite.
// The image's own would steer this program's loader and runtime.
func placeholders(env []string) []string {
	const chunk = 64 << 10 // the kernel limits the length of each
	made := []string{libraryPath()}
	for left := len(strings.Join(env, "\x00")) - len(made[0]); left > 0; left -= chunk {
		made = append(made, strings.Repeat("=", min(left, chunk)-1))
	}
	return made
}

// showEnvironment puts env in /proc/1/environ, from which cron jobs and SSH logins take a container's variables.
func showEnvironment(env []string) error {
	const startField = 50 // see proc_pid_stat(5)
	fields := strings.Fields(string(proc.Read("/proc/self/stat")))
	if len(fields) < startField {
		return fmt.Errorf("/proc/self/stat has only %d fields", len(fields))
	}
	start, err := strconv.ParseInt(fields[startField-1], 10, 64)
	if err != nil {
		return err
	}
	memory, err := os.OpenFile("/proc/self/mem", os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = memory.WriteAt([]byte(strings.Join(env, "\x00")+"\x00"), start)
	return errors.Join(err, memory.Close())
}
