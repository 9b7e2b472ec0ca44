//go:build !linux

package digest

import "os"

// Link is [os.Link], since links do not change a file's identity on this system.
func Link(from, to string) error { return os.Link(from, to) }

// RemoveAll is [os.RemoveAll].
func RemoveAll(dir string) error { return os.RemoveAll(dir) }
