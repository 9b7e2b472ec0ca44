package bench

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// counters are what a process has cost so far. Unlike times under emulation, they carry over to KVM.
type counters struct {
	cpu             time.Duration
	faults, written float64
}

func readCounters(pid int) (c counters) {
	// This is the clock that clock_getcpuclockid returns. It counts threads that have ended, too.
	var used unix.Timespec
	if unix.ClockGettime(int32(^pid<<3|2), &used) == nil {
		c.cpu = time.Duration(used.Nano())
	}
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	const minorFaults, majorFaults = 7, 9 // counted from the field after the name
	if fields := strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:])); len(fields) > majorFaults {
		minor, _ := strconv.ParseFloat(fields[minorFaults], 64)
		major, _ := strconv.ParseFloat(fields[majorFaults], 64)
		c.faults = minor + major
	}
	io, _ := os.ReadFile(fmt.Sprintf("/proc/%d/io", pid))
	_, rest, _ := strings.Cut(string(io), "wchar:")
	_, _ = fmt.Sscan(rest, &c.written) // a kernel may keep no such count
	return c
}
