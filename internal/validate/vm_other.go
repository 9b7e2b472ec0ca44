//go:build !linux

package validate

import (
	"context"
	"errors"

	"github.com/openenvvm/openenvvm/internal/text/report"
)

func (t *trial) judgeVM(context.Context, string) {
	t.check("build", func() report.Check {
		return unjudged(errors.New("microVMs run on Linux only; here, only a running server's URL can be validated"))
	})
}

func (t *trial) judgeTask(ctx context.Context, dir string) { t.judgeVM(ctx, dir) }
