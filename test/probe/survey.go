//go:build linux

package main

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log"
	"maps"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// survey prints all that a program can tell of its machine, one fact to a key.
func survey() {
	facts := map[string]string{"args": fmt.Sprintf("%q", os.Args)}
	note := func(key string, values ...any) { facts[key] = strings.TrimSpace(fmt.Sprintln(values...)) }
	self, _ := describeSelf(nil)
	for _, key := range []string{"dir", "uid", "gid", "hostname_resolves", "stdin_is_empty"} {
		note("self "+key, self.(object)[key])
	}
	note("self localhost", slices.Sorted(slices.Values(self.(object)["localhost"].([]string))))
	note("self pid is 1", os.Getpid() == 1)
	for _, entry := range os.Environ() {
		name, value, _ := strings.Cut(entry, "=")
		note("env "+name, value)
	}
	var system unix.Utsname
	_ = unix.Uname(&system)
	note("kernel", unix.ByteSliceToString(system.Release[:]))
	note("machine", unix.ByteSliceToString(system.Machine[:]))

	status, _ := os.ReadFile("/proc/self/status")
	for line := range strings.Lines(string(status)) {
		name, value, _ := strings.Cut(line, ":")
		if slices.Contains(strings.Fields("Umask Uid Gid Groups SigIgn CapPrm CapEff CapBnd CapAmb NoNewPrivs Seccomp"), name) {
			note("status "+name, strings.Fields(value))
		}
	}
	limits, _ := os.ReadFile("/proc/self/limits")
	for line := range strings.Lines(string(limits)) {
		note("limit "+strings.TrimSpace(line[:25]), strings.Fields(line[25:]))
	}
	for fd := range 3 {
		var stat unix.Stat_t
		_, err := unix.IoctlGetTermios(fd, unix.TCGETS)
		note(fmt.Sprint("stream ", fd), unix.Fstat(fd, &stat), stat.Mode&unix.S_IFMT, err)
	}
	for _, path := range []string{"/proc", "/sys", "/sys/fs/cgroup", "/dev", "/dev/pts", "/dev/shm", "/dev/mqueue", "/"} {
		var mount unix.Statfs_t
		note("mount "+path, unix.Statfs(path, &mount), mount.Type, mount.Flags&(unix.ST_RDONLY|unix.ST_NOSUID|unix.ST_NODEV|unix.ST_NOEXEC))
	}
	for name, err := range attempts() {
		note("try "+name, err)
	}
	_ = filepath.Walk("/", func(path string, info fs.FileInfo, err error) error {
		if path == "/proc" || path == "/sys" {
			return fs.SkipDir
		} else if err != nil {
			note("file "+path, err)
			return nil
		}
		note("file "+path, describeFile(path, info))
		// What the runtime makes has the time at which it did.
		if info.Mode().IsRegular() && !strings.HasPrefix(path, "/etc/") && path != "/.dockerenv" {
			note("time "+path, info.ModTime().Unix()) // a layer holds whole seconds
		}
		return nil
	})
	for _, key := range slices.Sorted(maps.Keys(facts)) {
		line, _ := json.Marshal([]string{key, facts[key]})
		fmt.Printf("%s\n", line)
	}
	log.Print("to standard error")
}

func describeFile(path string, info fs.FileInfo) string {
	stat := info.Sys().(*syscall.Stat_t)
	link, _ := os.Readlink(path)
	text := fmt.Sprint(info.Mode(), " ", stat.Uid, ":", stat.Gid, " ", stat.Rdev, " ", link)
	if file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0); err == nil {
		defer file.Close()
		if hash := sha256.New(); info.Mode().IsRegular() {
			_, _ = io.Copy(hash, file)
			text += fmt.Sprintf(" links=%d %.6x", stat.Nlink, hash.Sum(nil))
		}
	}
	buffer := make([]byte, 4096)
	for _, name := range []string{"security.capability", "user.note"} {
		if n, err := unix.Lgetxattr(path, name, buffer); err == nil {
			text += fmt.Sprintf(" %s=%x", name, buffer[:n])
		}
	}
	return text
}

// attempts does what programs expect to work, or to be refused.
func attempts() map[string]error {
	open := func(path string, flags int) error {
		file, err := os.OpenFile(path, flags|unix.O_NOCTTY, 0o644)
		if err == nil {
			err = file.Close()
		}
		return err
	}
	sleeper := exec.Command("probe", "sleep", "1h")
	signalled := sleeper.Start()
	if signalled == nil {
		_ = sleeper.Process.Signal(syscall.SIGTERM)
		signalled = sleeper.Wait()
	}
	listener, listening := net.Listen("tcp4", "127.0.0.1:80")
	if listening == nil {
		defer listener.Close()
	}
	return map[string]error{
		"a pty": open("/dev/ptmx", os.O_RDWR), "the terminal": open("/dev/tty", os.O_RDWR), "/dev/stdout": open("/dev/stdout", os.O_WRONLY),
		"shared memory": errors.Join(open("/dev/shm/x", os.O_CREATE), os.Remove("/dev/shm/x")),
		"a sysctl":      errors.Unwrap(open("/proc/sys/kernel/hostname", os.O_WRONLY)),
		"a mount":       unix.Mount("tmpfs", "/data", "tmpfs", 0, ""), "the host name": unix.Sethostname([]byte("x")),
		"a signal": signalled, "a low port": listening,
	}
}
