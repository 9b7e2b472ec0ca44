package main

import (
	"context"
	"fmt"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/control"
	"github.com/openenvvm/openenvvm/internal/pool/checkpoint"
	"github.com/openenvvm/openenvvm/internal/text/shell"
	"github.com/openenvvm/openenvvm/internal/text/terminal"
)

// warnOfCheckpoints comes before the build, while there is time to stop it.
func warnOfCheckpoints(ctx context.Context, a *app, output string) {
	old, err := bundle.Open(output)
	if err != nil {
		return
	}
	if old.Legacy {
		// Format 1.0 states no digests, so they are known only once its files have been read.
		files, _ := old.OpenVerified(ctx)
		for _, file := range files {
			_ = file.Close()
		}
	}
	if count := checkpoint.Count(old); count > 0 {
		a.log.Warnf("The package at %s has checkpoints (%d), which cannot be resumed if its contents change. "+
			"To keep them, press Ctrl-C and copy the package first; they follow the copy", output, count)
	}
}

// warnOfHolders names each run and pool that still serves the package which pkg has replaced.
func warnOfHolders(a *app, pkg *bundle.Bundle) {
	for _, h := range control.Outdated(pkg) {
		stop := shell.Self("stop", h.ID)
		if h.ByRoot {
			stop = shell.SelfAsRoot("stop", h.ID)
		}
		name := fmt.Sprint(h.Kind, " ", h.ID)
		if h.URL != "" {
			name += " at " + h.URL
		}
		a.log.Warnf(`The %s still serves the old package. Stop it with "%s" and start it again; given the source and --watch, it would follow edits`, terminal.OneLine(name), stop)
	}
}
