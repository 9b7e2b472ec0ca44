package main

import (
	"os"

	"github.com/openenvvm/openenvvm/internal/guest"
	"github.com/openenvvm/openenvvm/internal/host/confine"
)

// takeOtherRole does not return if this process is part of a guest, or the VMMs' reaper.
func takeOtherRole() {
	switch role := guest.Role(); {
	case role != nil:
		role()
		os.Exit(1)
	case confine.IsReaper():
		confine.Reap()
		os.Exit(0)
	}
}

// gainPrivileges does not return if a copy of this process, in a user namespace, has done the work.
func gainPrivileges() {
	if status, ran := confine.RunRootless(os.Args); ran {
		os.Exit(status)
	}
}
