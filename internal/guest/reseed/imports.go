//go:build linux

package reseed

import (
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// ImportsFile is where the hook notes imports, for as long as the file exists. It is repeated in hook.py.
const ImportsFile = "/dev/.openenvvm-imports"

// maxImports keeps a status within one frame, even if JSON must escape every byte.
const maxImports = 8 << 10

// TakeImports returns what has been noted in a file since the last call. The first call makes the file.
func TakeImports(path string) string {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0o600)
	if err != nil {
		return ""
	}
	defer file.Close()
	// The notes are only for a progress line, so one that is lost does no harm.
	notes, _ := io.ReadAll(io.LimitReader(file, maxImports))
	_, _ = file.Truncate(0), file.Chmod(0o622)
	return string(notes)
}
