package lifetime

import (
	"context"
	"errors"
	"testing"
)

// late is a life that tells nobody of its end, as if the goroutine that would had not run yet.
type late struct{ context.Context }

func (late) Done() <-chan struct{} { return nil }

var errClosed, errDestroyed = errors.New("closed"), errors.New("destroyed")

func TestTheCauseIsKnownAsSoonAsTheLifeEnds(t *testing.T) {
	life, end := context.WithCancelCause(t.Context())
	ctx, cancel := Within(t.Context(), late{life})
	defer cancel()
	if err := ctx.Err(); err != nil {
		t.Fatalf("it began with %v", err)
	}
	end(errClosed)
	if cause := context.Cause(ctx); !errors.Is(cause, errClosed) {
		t.Errorf("the cause is %v", cause)
	}
}

func TestAConsequenceDoesNotOvertakeItsCause(t *testing.T) {
	session, closeSession := context.WithCancelCause(t.Context())
	machine, destroy := context.WithCancelCause(t.Context())
	open, cancel := Within(t.Context(), late{session})
	defer cancel()
	alive, cancel := Within(open, machine)
	defer cancel()
	closeSession(errClosed)
	destroy(errDestroyed)
	<-alive.Done()
	if cause := context.Cause(alive); !errors.Is(cause, errClosed) {
		t.Errorf("the cause is %v", cause)
	}
}

func TestTheEndOfALifeWakesWhatWaitsBelowIt(t *testing.T) {
	life, end := context.WithCancelCause(t.Context())
	ctx, cancel := Within(t.Context(), life)
	defer cancel()
	child, cancel := context.WithCancel(ctx)
	defer cancel()
	end(errClosed)
	<-child.Done()
	if cause := context.Cause(child); !errors.Is(cause, errClosed) {
		t.Errorf("the cause is %v", cause)
	}
}
