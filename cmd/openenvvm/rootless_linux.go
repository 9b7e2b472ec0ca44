package main

import (
	"os"

	_ "github.com/openenvvm/openenvvm/internal/guest" // in a guest, this program is the agent
	"github.com/openenvvm/openenvvm/internal/host/confine"
)

// gainPrivileges does not return if a copy of this process, in a user namespace, has done the work.
func gainPrivileges() {
	if status, ran := confine.RunRootless(os.Args); ran {
		os.Exit(status)
	}
}
