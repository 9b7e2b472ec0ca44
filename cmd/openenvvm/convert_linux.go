package main

import (
	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/pool/checkpoint"
)

// warnOfCheckpoints comes before the build, while there is time to stop it.
func warnOfCheckpoints(a *app, output string) {
	old, err := bundle.Open(output)
	if err != nil {
		return
	}
	if count := checkpoint.Count(old); count > 0 {
		a.log.Warnf("The package at %s has checkpoints (%d), which cannot be resumed if its contents change. "+
			"To keep them, press Ctrl-C and copy the package first; they follow the copy", output, count)
	}
}
