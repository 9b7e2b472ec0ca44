//go:build !linux

package doctor

import (
	"context"

	"github.com/openenvvm/openenvvm/internal/text/report"
)

func examineHost(context.Context) []Check {
	return []Check{{"linux", report.Fail, "microVMs run on Linux only", "Convert here, and run on a Linux host or in a Linux VM (WSL 2 on Windows, Lima on macOS)."}}
}
