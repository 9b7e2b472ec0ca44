//go:build linux

package pool

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/openenvvm/openenvvm/internal/launch"
	"github.com/openenvvm/openenvvm/internal/pool/checkpoint"
	"github.com/openenvvm/openenvvm/internal/pool/history"
	"github.com/openenvvm/openenvvm/internal/pool/session"
	"github.com/openenvvm/openenvvm/internal/pool/tokens"
)

// NewSession returns a session that has an id, but no slot or VM until it is started. The caller closes it.
func (p *Pool) NewSession(who tokens.Caller, kind session.Kind, request launch.Request) (s *session.Session, err error) {
	err = p.withVariant(who, request, func(t *variant) {
		s = t.newSession(who.Name, kind, t.newID(who.Name, request.IsPlain()))
		if kind == session.BySocket {
			t.ofSockets[s.ID] = s
		}
	})
	if err != nil || request.Egress == s.Info().Request.Egress {
		return s, err
	}
	if err := s.ChooseEgress(request.Egress); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

// Resume returns a session that continues the episode in a checkpoint. If name is not empty, the checkpoint must be of that package. If
// egress is not empty, it replaces the checkpoint's. An unusable checkpoint is refused before any wait for a slot.
func (p *Pool) Resume(ctx context.Context, who tokens.Caller, id, name, egress string, reseed bool) (s *session.Session, err error) {
	if err := p.Checkpoints.Check(who, id); err != nil {
		return nil, err
	}
	err = p.Checkpoints.Use(id, func(saved checkpoint.Saved) (err error) {
		// The checkpoint keeps its package, which may since have been deleted.
		if name != "" && (name == saved.Package || name == saved.Request.Package) {
			name = saved.Request.Package
		} else if name, err = p.lookUpPackage(who, name); err != nil {
			return err
		}
		source, err := p.catalogue.FindFor(ctx, saved, name)
		if err == nil {
			p.withSource(source, func(t *variant) {
				s = t.newSession(who.Name, session.ByURL, t.newID(who.Name, !saved.OwnEgress && egress == ""))
			})
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	if egress != "" {
		err = s.ChooseEgress(egress)
	}
	if err == nil {
		err = s.Resume(ctx, id, reseed)
	}
	if err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

// ListCheckpoints returns the checkpoints that the caller may see. Those that this pool cannot start say why.
func (p *Pool) ListCheckpoints(ctx context.Context, who tokens.Caller) []checkpoint.Checkpoint {
	all := p.Checkpoints.List(func(saved checkpoint.Saved) error {
		if !who.Sees(saved.Owner) {
			return nil
		}
		source, err := p.catalogue.FindFor(ctx, saved, "")
		if err != nil {
			return err
		}
		return source.Close()
	})
	return slices.DeleteFunc(all, func(c checkpoint.Checkpoint) bool { return !who.Sees(c.Owner) })
}

// DeleteCheckpoint removes a checkpoint that the caller may reach.
func (p *Pool) DeleteCheckpoint(ctx context.Context, who tokens.Caller, id string) error {
	if err := p.Checkpoints.Check(who, id); err != nil {
		return err
	}
	return p.Checkpoints.Delete(ctx, id)
}

// Adopt recreates a session whose pool has gone, and gives it a slot. It has no VM until it is
// reset. It has no egress either, since its old policy is unknown.
func (p *Pool) Adopt(ctx context.Context, who tokens.Caller, id string) (*session.Session, error) {
	gone := errors.New("the pool that had the session has gone")
	if who != tokens.Operator && !who.Made(id) {
		return nil, &history.End{Reason: history.Unknown}
	} else if p.catalogue.Default() == "" || strings.HasPrefix(id, ownSettingsMark) {
		return nil, &session.LostError{Cause: gone, Final: true} // its package and settings are unknown
	}
	p.mu.Lock()
	s := p.standard.newSession(who.Name, session.ByURL, id)
	p.mu.Unlock()
	if err := cmp.Or(s.ChooseEgress("none"), p.Admit(ctx, s)); err != nil {
		s.Close()
		return nil, &session.LostError{Cause: fmt.Errorf("%w: %w", gone, err)}
	}
	s.Lose(fmt.Errorf("%w, and the session has no egress until that is set again", gone))
	// Another request may have adopted it first.
	found := p.Find(who, id)
	if found != s {
		s.Close()
	}
	if found == nil {
		return nil, session.ErrEnded
	}
	return found, nil
}

// Find returns this pool's session with an ID, or nil if there is none that the caller may reach. Unlike Lookup, it does not claim orphans.
func (p *Pool) Find(who tokens.Caller, id string) *session.Session {
	p.mu.Lock()
	defer p.mu.Unlock()
	s := cmp.Or(p.sessions[id], p.asleep[id], p.ofSockets[id])
	if waiting := p.preparing[id]; waiting != nil {
		s = waiting.session
	}
	if s == nil || !who.Reaches(s.Owner()) {
		return nil
	}
	return s
}
