//go:build linux

package guest

import (
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/openenvvm/openenvvm/internal/guest/agent"
	"github.com/openenvvm/openenvvm/internal/network"
)

// maxListeners keeps a Status within one frame.
const maxListeners = 256

func readStatus() (agent.Status, error) {
	status := agent.Status{AvailableMiB: int(procNumber("/proc/meminfo", "MemAvailable:") >> 10)}
	status.Listeners = slices.DeleteFunc(network.ReadSockets("/proc/net").Listeners, func(l netip.AddrPort) bool { return l.Port() == agent.Port })
	status.Listeners = status.Listeners[:min(len(status.Listeners), maxListeners)]

	var user, nice, system, idle, waiting uint64
	if _, err := fmt.Sscan(procField("/proc/stat", "cpu "), &user, &nice, &system, &idle, &waiting); err != nil {
		return status, fmt.Errorf("reading /proc/stat: %w", err)
	}
	var own unix.Tms
	if _, err := unix.Times(&own); err != nil {
		return status, err
	}
	busy := user + nice + system + waiting
	status.BusyTicks = busy - min(uint64(own.Utime+own.Stime), busy)
	return status, nil
}

// readUsage allows for the largest peak that a process has come down from.
func readUsage() agent.Usage {
	var shed uint64
	for _, pid := range processes() {
		// The kernel's threads have no program, and under emulation reading them all takes a second.
		if _, err := os.Readlink(fmt.Sprintf("/proc/%d/exe", pid)); err != nil {
			continue
		}
		status := fmt.Sprintf("/proc/%d/status", pid)
		peak := procNumber(status, "VmHWM:")
		shed = max(shed, peak-min(peak, procNumber(status, "VmRSS:")))
	}
	available := procNumber("/proc/meminfo", "MemAvailable:")
	return agent.Usage{SpareMiB: int((available - min(available, shed)) >> 10), Kills: int(procNumber("/proc/vmstat", "oom_kill "))}
}

// connectionWarning names the connections that a snapshot is about to cut.
func connectionWarning() string {
	peers := network.ReadSockets("/proc/net").Outbound
	if len(peers) == 0 {
		return ""
	}
	return fmt.Sprintf("Connections to %v were open at the snapshot, and are broken in every restored VM; the server must open them again when it needs them", peers[:min(len(peers), 8)])
}

// procField returns the rest of the first line of a file that starts with prefix.
func procField(path, prefix string) string {
	text, _ := os.ReadFile(path)
	for line := range strings.Lines(string(text)) {
		if rest, ok := strings.CutPrefix(line, prefix); ok {
			return strings.TrimSpace(rest)
		}
	}
	return ""
}

func procNumber(path, prefix string) uint64 {
	digits, _, _ := strings.Cut(procField(path, prefix), " ")
	number, _ := strconv.ParseUint(digits, 10, 64)
	return number
}
