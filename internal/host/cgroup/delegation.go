//go:build linux

package cgroup

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// A group of version 2 that passes controllers on may hold no process, so ours gets two children. With all
// VMs in one of them, the gateway has half of the CPUs when it wants them, however many VMs are busy.
const (
	hostGroup = prefix + "host"
	vmsGroup  = prefix + "vms"
)

// delegate returns a group of version 2 whose children get the controllers, and keep them.
func delegate(own string) (string, error) {
	if own == "" {
		return "", errors.New("the kernel has no cpu, memory and pids controllers")
	}
	if filepath.Base(own) == hostGroup {
		own = filepath.Dir(own) // another openenvvm was here first
	} else if hasSystemd() && own != mountPoint && !isDelegated(unitOf(own)) {
		var err error
		if own, err = enterScope(own); err != nil {
			return "", err
		}
	}
	// The root group may hold processes, and there each VM competes as one of them.
	if err := passOn(own); !errors.Is(err, unix.EBUSY) && !isThere(filepath.Join(own, hostGroup)) {
		return own, err
	}
	vms := filepath.Join(own, vmsGroup)
	if err := moveToChild(own); err != nil {
		return "", err
	}
	if err := os.MkdirAll(vms, 0o755); err != nil {
		return "", err
	}
	return vms, passOn(vms)
}

func passOn(dir string) error {
	err := write(filepath.Join(dir, "cgroup.subtree_control"), "+"+strings.Join(controllers, " +"))
	if errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("%s was not given all of the controllers %s", dir, strings.Join(controllers, ", "))
	}
	return err
}

// moveToChild moves a group's processes into a child, where its limits hold as before, and passes the controllers on.
func moveToChild(dir string) error {
	leaf := filepath.Join(dir, hostGroup)
	err := os.MkdirAll(leaf, 0o755)
	if err != nil {
		return err
	}
	// A process may start another meanwhile.
	for range 10 {
		members, _ := os.ReadFile(filepath.Join(dir, "cgroup.procs"))
		for pid := range strings.FieldsSeq(string(members)) {
			_ = write(filepath.Join(leaf, "cgroup.procs"), pid) // it may have ended; passOn says if it is still there
		}
		if err = passOn(dir); !errors.Is(err, unix.EBUSY) {
			break
		}
	}
	return err
}

func isThere(path string) bool { return unix.Access(path, unix.F_OK) == nil }
