//go:build linux

package pool

import (
	"context"

	"github.com/openenvvm/openenvvm/internal/pool/postmortem"
)

// noteFault marks the episode as one to keep. The first fault is the one that is told.
func (g *instance) noteFault(fault error) { g.fault.CompareAndSwap(nil, &fault) }

// keepIfFailed comes before the VM is destroyed, by whichever path is first.
func (g *instance) keepIfFailed() {
	g.keeping.Do(func() {
		if death := context.Cause(g.vm.Life()); death != nil && !g.destroyed.Load() {
			g.fault.Store(&death)
		}
		fault, config := g.fault.Load(), g.pool.config
		if fault == nil || config.KeepFailed == 0 || g.owner.Load() == nil {
			return
		}
		log := config.Log.WithField("session", g.label())
		flushing, cancel := context.WithTimeout(g.vm.Life(), CloseGrace)
		defer cancel()
		g.vm.Flush(flushing)
		episode := postmortem.Episode{ID: g.label(), Cause: (*fault).Error(), Output: g.journal.Entries()}
		if g.evicted.Load() {
			episode.Unsaved = "its memory was needed at once"
		}
		if err := g.pool.source.Keep(g.vm, episode, config.KeepFailed); err != nil {
			log.Warnf("The failed episode could not be kept: %v", err)
		} else {
			log.Info(`Kept the failed episode for "openenvvm logs" and "openenvvm exec"`)
		}
	})
}
