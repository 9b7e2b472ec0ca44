// Package lifetime ties a piece of work to the life of what it is done on.
package lifetime

import "context"

// Within returns a context that ends with ctx or with life, and has the cause of whichever ended it.
// Its Err and its cause show the end of life at once, though Done may close a moment later. So whoever
// meets a consequence of that end, such as a closed connection, can always learn the real cause.
func Within(ctx, life context.Context) (context.Context, context.CancelFunc) {
	inner, cancel := context.WithCancelCause(ctx)
	c := &bounded{Context: inner, parent: ctx, life: life, cancel: cancel}
	stop := context.AfterFunc(life, c.catchUp)
	return c, func() {
		stop()
		cancel(nil)
	}
}

type bounded struct {
	context.Context
	parent, life context.Context
	cancel       context.CancelCauseFunc
}

func (c *bounded) Err() error {
	c.catchUp()
	return c.Context.Err()
}

// catchUp asks the parent first, since that may be bounded by a life whose end has brought on this one's.
func (c *bounded) catchUp() {
	lifeCause := context.Cause(c.life)
	if cause := context.Cause(c.parent); cause != nil {
		c.cancel(cause)
	} else if lifeCause != nil {
		c.cancel(lifeCause)
	}
}
