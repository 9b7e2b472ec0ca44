//go:build linux

package guest

import (
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/openenvvm/openenvvm/internal/guest/agent"
	"github.com/openenvvm/openenvvm/internal/guest/proc"
)

// container is the PID and mount namespaces of the image's processes, from which the agent and the kernel's threads cannot be seen.
type container struct {
	initramfs *os.File
	children  *children

	// first is the agent's id for the container's PID 1.
	first       int
	mounts, ids *os.File
}

// start makes the namespaces, and runs the command in them. The status is that of the first process, which is the command's.
func (c *container) start(process agent.Spec, streams [3]*os.File, stopSignal unix.Signal) (pid int, ended <-chan unix.WaitStatus, err error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, nil, err
	}
	ours, theirs := os.NewFile(uintptr(pair[0]), "orders"), os.NewFile(uintptr(pair[1]), "orders")
	defer ours.Close() // a first process that has had no orders then ends

	order := firstOrder{NoInit: process.NoInit, StopSignal: stopSignal}
	err = onOwnThread(func() (err error) {
		defer theirs.Close()
		if order.Launch, err = prepareLaunch(process, streams); err != nil {
			return err
		}
		order.NoInit = order.NoInit || isInit(order.Launch)
		dropCapabilities(process)
		c.first, ended, err = c.startSelf(slices.Concat([]string{firstProcessName, "--"}, process.Command), placeholders(order.Launch.Env),
			unix.CLONE_NEWPID|unix.CLONE_NEWNS, streams[0], streams[1], streams[2], theirs)
		return err
	})
	if err != nil {
		return 0, nil, err
	}
	if err := c.furnish(streams); err != nil {
		return 0, nil, fmt.Errorf("making the image's PID namespace: %w", err)
	}

	if err := gob.NewEncoder(ours).Encode(order); err != nil {
		return 0, nil, err
	}
	// The socket closes with nothing said once the command has started.
	var errno syscall.Errno
	if err := gob.NewDecoder(ours).Decode(&errno); !errors.Is(err, io.EOF) {
		return 0, nil, fmt.Errorf("starting %s: %w", order.Launch.Program, errors.Join(err, errno))
	}
	return c.first, ended, nil
}

// startSelf runs this program in another role. It starts in the initramfs, which has any libraries
// that it needs, and has the image's root as its working folder.
func (c *container) startSelf(args, env []string, namespaces uintptr, files ...*os.File) (int, <-chan unix.WaitStatus, error) {
	if err := os.Chdir("/"); err != nil {
		return 0, nil, err
	}
	return c.children.start(func() (int, error) {
		return syscall.ForkExec("/init", args, &syscall.ProcAttr{
			Env: env, Files: descriptors(files...),
			Sys: &syscall.SysProcAttr{Chroot: pathOf(c.initramfs), Setsid: true, Cloneflags: namespaces},
		})
	})
}

// furnish gives the namespaces their /proc. Only a process inside them can mount it, and the first may not.
func (c *container) furnish(streams [3]*os.File) (err error) {
	if c.mounts, err = os.Open(fmt.Sprintf("/proc/%d/ns/mnt", c.first)); err != nil {
		return err
	}
	if c.ids, err = os.Open(fmt.Sprintf("/proc/%d/ns/pid", c.first)); err != nil {
		return err
	}
	return c.enter(func() error {
		_, ended, err := c.startSelf([]string{procMounterName}, []string{libraryPath()}, 0, streams[:]...)
		if err != nil {
			return err
		} else if status := <-ended; status != 0 {
			return fmt.Errorf("mounting /proc ended with status %d", exitOf(status).Status)
		}
		return lockKernelSettings()
	})
}

const procMounterName = "openenvvm-mount-proc"

func runProcMounter() {
	if err := errors.Join(unix.Unmount("proc", unix.MNT_DETACH), unix.Mount("proc", "proc", "proc", safe, "")); err != nil {
		fmt.Fprintln(os.Stderr, "openenvvm: mounting /proc:", err)
		return
	}
	os.Exit(0)
}

// enter calls f on a thread that sees the container's files, and whose children are the container's.
func (c *container) enter(f func() error) error {
	if c.ids == nil {
		return errors.New("the image's command has not started")
	}
	return onOwnThread(func() error {
		if err := errors.Join(unix.Setns(int(c.mounts.Fd()), unix.CLONE_NEWNS), unix.Setns(int(c.ids.Fd()), unix.CLONE_NEWPID)); err != nil {
			return err
		}
		return f()
	})
}

// spawn starts one more process, as "docker exec" does, in a session of its own.
func (c *container) spawn(process agent.Spec, streams [3]*os.File, onTerminal bool) (pid int, ended <-chan unix.WaitStatus, err error) {
	err = c.enter(func() error {
		l, err := prepareLaunch(process, streams)
		if err != nil {
			return err
		}
		dropCapabilities(process)
		pid, ended, err = c.children.start(func() (int, error) {
			return syscall.ForkExec(l.Program, l.Args, &syscall.ProcAttr{
				Env: l.Env, Files: descriptors(streams[:]...),
				Sys: &syscall.SysProcAttr{Setsid: true, Setctty: onTerminal, Credential: &l.Credential},
			})
		})
		if err != nil {
			return fmt.Errorf("starting %s: %w", l.Program, err)
		}
		return nil
	})
	return pid, ended, err
}

// processes returns the agent's ids for the container's processes, and for any kernel threads that are younger.
func (c *container) processes() []int {
	// After the highest id the kernel starts again at this one.
	const firstReused = 300
	return slices.DeleteFunc(proc.Numbered("/proc"), func(pid int) bool { return pid < min(c.first, firstReused) })
}
