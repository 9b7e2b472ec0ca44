package qemu

import (
	"fmt"
	"math"
	"time"
)

// clockArgs tells the guest the rate of its time-stamp counter, which under
// emulation is the host's. On a busy host the guest's own measurement fails,
// and leaves it with a slow clock or none.
func clockArgs() []string {
	startTime, startTicks := sampleClocks()
	time.Sleep(20 * time.Millisecond)
	endTime, endTicks := sampleClocks()
	kHz := float64(endTicks-startTicks) / endTime.Sub(startTime).Seconds() / 1000
	return []string{fmt.Sprintf("tsc_early_khz=%.0f", kHz)}
}

// sampleClocks reads both clocks at one instant: the tightest of several tries.
func sampleClocks() (now time.Time, ticks uint64) {
	best := uint64(math.MaxUint64)
	for range 32 {
		before, at, after := readTSC(), time.Now(), readTSC()
		if gap := after - before; gap < best {
			best, now, ticks = gap, at, before+gap/2
		}
	}
	return now, ticks
}

func readTSC() uint64
