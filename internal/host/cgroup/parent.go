//go:build linux

package cgroup

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

const mountPoint = "/sys/fs/cgroup"

var controllers = []string{"cpu", "memory", "pids"}

// Parent is where groups are made. They are siblings, with no group around
// them, so that each competes for CPU time as one process would.
type Parent struct {
	// Unified says that this is version 2.
	Unified bool
	// dirs has a folder for each controller.
	dirs map[string]string
}

func (p *Parent) distinct() []string { return slices.Compact(slices.Sorted(maps.Values(p.dirs))) }

// Find returns a place for groups within the limits that this process is under.
func Find() (*Parent, error) {
	memberships, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return nil, err
	}
	p, unified := &Parent{dirs: map[string]string{}}, ""
	for line := range strings.Lines(string(memberships)) {
		parts := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(parts) == 3 && parts[1] == "" {
			unified = visible(mountPoint, parts[2])
		}
		for _, name := range controllers {
			if len(parts) == 3 && slices.Contains(strings.Split(parts[1], ","), name) {
				p.dirs[name] = visible(filepath.Join(mountPoint, name), parts[2])
			}
		}
	}
	if p.Unified = len(p.dirs) < len(controllers); p.Unified {
		dir, err := delegate(unified)
		if err != nil {
			return nil, err
		}
		for _, name := range controllers {
			p.dirs[name] = dir
		}
	}
	for _, dir := range p.dirs {
		if err := unix.Access(dir, unix.W_OK); err != nil {
			return nil, fmt.Errorf("%s: %w", dir, err)
		}
	}
	return p, nil
}

// visible allows for a container, which has only its own group mounted.
func visible(mount, group string) string {
	dir := filepath.Join(mount, filepath.Clean("/"+group))
	if _, err := os.Stat(dir); err != nil {
		return mount
	}
	return dir
}

// delegate returns a group of version 2 whose children get the controllers. Such
// a group may hold no process, so this one steps into a child of its own group
// if it is alone there, and otherwise looks further up, short of any limit.
func delegate(own string) (string, error) {
	if own == "" {
		return "", errors.New("the kernel has no cpu, memory and pids controllers")
	}
	enable := func(dir string) error {
		return write(filepath.Join(dir, "cgroup.subtree_control"), "+"+strings.Join(controllers, " +"))
	}
	self := strconv.Itoa(os.Getpid())
	if members, _ := os.ReadFile(filepath.Join(own, "cgroup.procs")); strings.TrimSpace(string(members)) == self {
		leaf := filepath.Join(own, prefix+self)
		if os.Mkdir(leaf, 0o755) == nil {
			_ = write(filepath.Join(leaf, "cgroup.procs"), self) // enable then says what is wrong
		}
	}
	for dir := own; ; dir = filepath.Dir(dir) {
		err := enable(dir)
		if err == nil || dir == mountPoint {
			return dir, err
		}
		if isLimited(dir) {
			return "", fmt.Errorf("%w, and a group further up would be outside that one's limits", err)
		}
	}
}

func isLimited(dir string) bool {
	return slices.ContainsFunc([]string{"memory.max", "cpu.max"}, func(file string) bool {
		text, err := os.ReadFile(filepath.Join(dir, file))
		return err == nil && !strings.HasPrefix(string(text), "max")
	})
}
