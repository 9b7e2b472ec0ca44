//go:build linux

package pool

import (
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/openenvvm/openenvvm/internal/vm"
)

// lowDisk is where an episode is ended. It allows for some writing before the next look.
const lowDisk = 4 * vm.DiskReserve

// findShortage returns what the host has too little of for one more VM, so that those which run are spared.
func (p *Pool) findShortage() error {
	open, descriptors := p.source.Descriptors()
	switch free, known := p.source.FreeDisk(); {
	case known && free < 2*vm.DiskReserve:
		return fmt.Errorf("the cache's disk has %d MiB left; free some, or move OPENENVVM_CACHE: %w", free>>20, unix.ENOSPC)
	case open > descriptors-2*descriptorsPerVM:
		return fmt.Errorf(`the pool is near its limit of %d descriptors; raise it with "ulimit -n" or LimitNOFILE`, descriptors)
	}
	return nil
}

// guardDisk ends the episode that has written most when the host's disk is nearly
// full. Scratch disks are sparse, so together they may promise more than there is.
func (p *Pool) guardDisk() {
	if free, known := p.source.FreeDisk(); !known || free > lowDisk {
		return
	}
	var largest *instance
	most := int64(lowDisk / 2) // ending a smaller one would not help
	for _, guest := range p.instances() {
		if used := guest.vm.DiskUse(); used > most {
			largest, most = guest, used
		}
	}
	if largest != nil {
		largest.vm.Kill(fmt.Errorf("it wrote %d MiB, and the host's disk is nearly full; lower --disk, or give the cache more room", most>>20))
	}
}
