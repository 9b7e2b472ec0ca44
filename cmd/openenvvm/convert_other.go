//go:build !linux

package main

import (
	"context"

	"github.com/openenvvm/openenvvm/internal/bundle"
)

// These have nothing to say where no pool can run.

func warnOfCheckpoints(context.Context, *app, string) {}
func warnOfHolders(*app, *bundle.Bundle)              {}
