//go:build linux

package pool

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/openenvvm/openenvvm/internal/pool/instance"
	"github.com/openenvvm/openenvvm/internal/pool/machine"
	"github.com/openenvvm/openenvvm/internal/pool/session"
)

var errReplaced = errors.New("a later version of its package has replaced it")

// Replace gives new sessions a later version of the pool's only package, once a VM of that has started. The other
// sessions keep their version. The pool closes the source that is left over: the old one, or on failure the new.
// It may be called once Start has returned, by one goroutine at a time.
func (p *Pool) Replace(ctx context.Context, source machine.Source) error {
	p.mu.Lock()
	next := p.addTemplate(source)
	p.mu.Unlock()
	first, err := next.start(ctx, source.First)
	if err != nil {
		return err
	}
	if err := cmp.Or(first.Warm(ctx), context.Cause(ctx), context.Cause(first.Machine.Life())); err != nil {
		first.Destroy()
		return err
	}

	p.mu.Lock()
	old := p.only
	old.replaced, next.warm = true, true
	next.makeOnly()
	p.standby = slices.DeleteFunc(p.standby, func(i *instance.Instance) bool {
		i.Discard(errReplaced)
		return true
	})
	shared, pending := old.shared, p.beginStart(next)
	p.mu.Unlock()
	// No client owns the shared VM, so nothing else would end it.
	shared.CloseBecause(errReplaced)
	pending.addToStandby(first)
	return nil
}

// makeOnly is called with mu, or before the pool is shared.
func (t *template) makeOnly() {
	t.only = t
	t.shared = session.New(&t.sessionConfig, session.Shared, string(session.Shared))
	t.shared.Lose(errUnused)
}

// onlyShared returns the shared session of a pool that has one package, and otherwise nil.
func (p *Pool) onlyShared() *session.Session {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.only == nil {
		return nil
	}
	return p.only.shared
}
