//go:build linux

package pool

import (
	"slices"

	"github.com/openenvvm/openenvvm/internal/pool/instance"
	"github.com/openenvvm/openenvvm/internal/pool/pressure"
)

// holders shows a pool's VMs to its memory guard.
type holders struct{ *Pool }

// spares returns the VMs that stand by, and then those that are closing. The caller holds mu.
func (p holders) spares() []*instance.Instance {
	closing := slices.DeleteFunc(p.fleet.All(), func(i *instance.Instance) bool { return !i.Retiring() || i.Freed() })
	return slices.Concat(p.standby, closing)
}

func (p holders) SpareBytes() (bytes int64) {
	p.mu.Lock()
	spares := p.spares()
	p.mu.Unlock()
	for _, i := range spares {
		bytes += i.Machine.MemoryUse()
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
		spares[0].Destroy()
	}
	return len(spares) > 0
}

func (p holders) Episodes() (episodes []pressure.Episode) {
	for _, i := range p.fleet.All() {
		if i.Owned() && !i.Freed() {
			episodes = append(episodes, pressure.Episode{Bytes: i.Machine.MemoryUse(), End: i.Evict})
		}
	}
	return episodes
}

// Charge sets memory aside for clones that each copy so many bytes, until release is called.
func (p *Pool) Charge(count int, each int64) (release func(), err error) {
	if release, err = p.memory.Charge(count, each); err != nil {
		p.mu.Lock()
		defer p.mu.Unlock()
		return nil, p.noRoomFor(count, err)
	}
	return release, nil
}
