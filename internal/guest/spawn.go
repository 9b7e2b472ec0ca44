//go:build linux

package guest

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"syscall"

	"github.com/moby/sys/signal"
	"github.com/moby/sys/user"
	"golang.org/x/sys/unix"

	"github.com/openenvvm/openenvvm/internal/guest/agent"
)

const (
	defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
	openFiles   = 1 << 20
)

// containerCapabilities are those that Docker leaves root. Without the others,
// root in the guest cannot trace the agent, load modules or change the network.
var containerCapabilities = []int{
	unix.CAP_CHOWN, unix.CAP_DAC_OVERRIDE, unix.CAP_FOWNER, unix.CAP_FSETID, unix.CAP_KILL,
	unix.CAP_SETGID, unix.CAP_SETUID, unix.CAP_SETPCAP, unix.CAP_NET_BIND_SERVICE, unix.CAP_NET_RAW,
	unix.CAP_SYS_CHROOT, unix.CAP_MKNOD, unix.CAP_AUDIT_WRITE, unix.CAP_SETFCAP,
}

// spawn starts the process as Docker would, in a session of its own.
func spawn(process agent.Spec, streams [3]*os.File, onTerminal bool) (pid int, err error) {
	account, err := user.GetExecUserPath(process.User, &user.ExecUser{Home: "/"}, "/etc/passwd", "/etc/group")
	if err != nil {
		return 0, fmt.Errorf("the image's USER %q: %w", process.User, err)
	}
	credential := &syscall.Credential{Uid: uint32(account.Uid), Gid: uint32(account.Gid), Groups: []uint32{uint32(account.Gid)}}
	for _, group := range account.Sgids {
		if !slices.Contains(credential.Groups, uint32(group)) {
			credential.Groups = append(credential.Groups, uint32(group))
		}
	}
	env := withDefaults(process.Env, "PATH="+defaultPath, "HOSTNAME="+hostname, "HOME="+account.Home)

	dir := cmp.Or(process.WorkingDir, "/")
	for _, folder := range append([]string{dir}, process.Volumes...) {
		if err := os.MkdirAll(folder, 0o755); err != nil {
			return 0, err
		}
	}
	defer os.Chdir("/") //nolint:errcheck // a task's paths start at the root
	err = errors.Join(
		os.Chdir(dir),
		// Owning its pipes lets any user open /dev/stdout.
		streams[1].Chown(account.Uid, account.Gid), streams[2].Chown(account.Uid, account.Gid),
		syscall.Setrlimit(unix.RLIMIT_NOFILE, &syscall.Rlimit{Cur: openFiles, Max: openFiles}),
		syscall.Setrlimit(unix.RLIMIT_NPROC, &syscall.Rlimit{Cur: unix.RLIM_INFINITY, Max: unix.RLIM_INFINITY}),
	)
	if err != nil {
		return 0, err
	}
	program, err := lookPath(process.Command[0], env)
	if err != nil {
		return 0, err
	}

	started := make(chan struct{})
	go func() {
		// Capabilities belong to a thread, and this one ends with the goroutine.
		runtime.LockOSThread()
		defer close(started)
		for capability := range 64 {
			if !process.Legacy && !slices.Contains(containerCapabilities, capability) {
				_ = unix.Prctl(unix.PR_CAPBSET_DROP, uintptr(capability), 0, 0, 0) // unknown past the kernel's last
			}
		}
		pid, err = syscall.ForkExec(program, process.Command, &syscall.ProcAttr{
			Dir: dir, Env: env, Files: []uintptr{streams[0].Fd(), streams[1].Fd(), streams[2].Fd()},
			Sys: &syscall.SysProcAttr{Setsid: true, Setctty: onTerminal, Credential: credential},
		})
	}()
	<-started
	if err != nil {
		return 0, fmt.Errorf("starting %s: %w", program, err)
	}
	return pid, nil
}

// withDefaults adds each default whose variable env does not set.
func withDefaults(env []string, defaults ...string) []string {
	for _, entry := range defaults {
		prefix := entry[:strings.IndexByte(entry, '=')+1]
		if !slices.ContainsFunc(env, func(e string) bool { return strings.HasPrefix(e, prefix) }) {
			env = append(env, entry)
		}
	}
	return env
}

// lookPath finds a program on the PATH in env.
func lookPath(name string, env []string) (string, error) {
	for _, entry := range env {
		if path, ok := strings.CutPrefix(entry, "PATH="); ok {
			_ = os.Setenv("PATH", path)
		}
	}
	program, err := exec.LookPath(name)
	if errors.Is(err, exec.ErrDot) {
		return program, nil
	}
	return program, err
}

func parseSignal(name string) (unix.Signal, error) {
	number, err := signal.ParseSignal(cmp.Or(name, "SIGTERM"))
	if err != nil {
		return 0, fmt.Errorf("the image's STOPSIGNAL: %w", err)
	}
	return number, nil
}
