package main

import (
	"context"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/pool/checkpoint"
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
