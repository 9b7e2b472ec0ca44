//go:build linux

package vm

import (
	"context"
	"errors"
	"testing"
)

// A real guest ends between a call's failure and its explanation only by chance.
func TestACallThatTheGuestsEndCutShortGivesItsExit(t *testing.T) {
	v, exit := &VM{}, &ExitError{}
	v.life, v.end = context.WithCancelCause(t.Context())
	ctx, cancel := v.WhileAlive(t.Context())
	defer cancel()
	v.end(exit)
	<-ctx.Done()
	if err := v.explain(ctx, errors.New("the call failed")); !errors.Is(err, exit) {
		t.Errorf("got %v, want the exit", err)
	}
}
