//go:build !linux

package doctor

import "context"

func examineHost(context.Context) []Check {
	return []Check{failed("linux", "microVMs run on Linux only", "Convert here, and run on a Linux host or in a Linux VM (WSL 2 on Windows, Lima on macOS).")}
}

// Boot fails, since no VM can run here.
func Boot(ctx context.Context, _ BootOptions) []Check { return examineHost(ctx) }
