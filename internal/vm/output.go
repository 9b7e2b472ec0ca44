//go:build linux

package vm

import (
	"bytes"
	"context"
	"io"

	"golang.org/x/time/rate"
)

// A guest's output is slowed past these, as by a slow pipe. Nothing is lost.
const (
	outputRate  = 1 << 20
	outputBurst = 4 << 20
	// lineCost stands for the label that each line gets in a log.
	lineCost = 40
)

// throttle makes writers that share one VM's allowance.
type throttle struct {
	life      context.Context
	allowance *rate.Limiter
}

func newThrottle(life context.Context) throttle {
	return throttle{life, rate.NewLimiter(outputRate, outputBurst)}
}

func (t throttle) to(writers ...io.Writer) io.Writer { return throttled{t, io.MultiWriter(writers...)} }

type throttled struct {
	throttle
	to io.Writer
}

func (t throttled) Write(p []byte) (int, error) {
	// Once the VM has ended, only its last words are left to come.
	_ = t.allowance.WaitN(t.life, min(len(p)+lineCost*bytes.Count(p, []byte("\n")), outputBurst))
	return t.to.Write(p)
}
