//go:build !linux

package main

import "context"

// warnOfCheckpoints has nothing to say where no pool can run.
func warnOfCheckpoints(context.Context, *app, string) {}
