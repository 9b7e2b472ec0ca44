//go:build linux && !amd64

package qemu

// clockArgs has nothing to add where the timer states its own rate.
func clockArgs() []string { return nil }
