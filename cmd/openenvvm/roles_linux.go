package main

import (
	"os"

	"github.com/openenvvm/openenvvm/internal/guest"
	"github.com/openenvvm/openenvvm/internal/host/confine"
)

// takeOtherRole does not return if this process is a guest's init, or the VMMs' reaper.
func takeOtherRole() {
	switch {
	case guest.IsInit():
		guest.Main()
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
