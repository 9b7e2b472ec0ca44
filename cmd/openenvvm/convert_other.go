//go:build !linux

package main

// warnOfCheckpoints has nothing to say where no pool can run.
func warnOfCheckpoints(*app, string) {}
