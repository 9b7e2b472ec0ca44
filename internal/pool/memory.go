//go:build linux

package pool

import (
	"fmt"
	"slices"

	"github.com/openenvvm/openenvvm/internal/pool/pressure"
)

// holders shows a pool's VMs to its memory guard.
type holders struct{ *Pool }

// spares returns the VMs that stand by, and then those that are closing. The caller holds the lock.
func (p holders) spares() []*instance {
	spares := slices.Clone(p.standby)
	for guest := range p.live {
		if guest.retiring.Load() && !guest.destroyed.Load() {
			spares = append(spares, guest)
		}
	}
	return spares
}

func (p holders) SpareBytes() (bytes int64) {
	p.mu.Lock()
	spares := p.spares()
	p.mu.Unlock()
	for _, guest := range spares {
		bytes += guest.vm.MemoryUse()
	}
	return bytes
}

func (p holders) DropSpare() bool {
	p.mu.Lock()
	spares := p.spares()
	if len(p.standby) > 0 {
		p.standby = slices.Delete(p.standby, 0, 1)
	}
	p.mu.Unlock()
	if len(spares) > 0 {
		spares[0].destroy()
	}
	return len(spares) > 0
}

// Episodes includes a VM that has died and is being saved, since it still holds its memory.
func (p holders) Episodes() (episodes []pressure.Episode) {
	for _, guest := range p.instances() {
		if guest.taken.Load() && !guest.evicted.Load() {
			episodes = append(episodes, pressure.Episode{Bytes: guest.vm.MemoryUse(), End: guest.evict})
		}
	}
	return episodes
}

// evict does not wait for the VM to be saved, as the memory is needed now.
func (g *instance) evict(cause error) {
	g.evicted.Store(true)
	g.vm.Kill(cause)
	_ = g.vm.Close() // what is left goes with the launcher's folder
}

// charge sets memory aside for clones that each copy so many bytes, until release is called.
func (p *Pool) charge(count int, each int64) (release func(), err error) {
	if release, err = p.memory.Charge(count, each); err != nil {
		p.mu.Lock()
		defer p.mu.Unlock()
		return nil, fmt.Errorf("there is no room for %d more: %w", count, p.full(err))
	}
	return release, nil
}
