//go:build linux

package guest

import (
	"encoding/hex"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/openenvvm/openenvvm/internal/agent"
)

// maxListeners keeps a Status within one frame.
const maxListeners = 256

func readStatus() (agent.Status, error) {
	status := agent.Status{AvailableMiB: int(procNumber("/proc/meminfo", "MemAvailable:") >> 10)}
	for _, table := range []string{"/proc/net/tcp", "/proc/net/tcp6"} {
		text, _ := os.ReadFile(table) // the kernel may have no IPv6
		status.Listeners = append(status.Listeners, parseListeners(string(text))...)
	}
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

// parseListeners reads a table such as /proc/net/tcp.
func parseListeners(table string) (listeners []netip.AddrPort) {
	const listening = "0A"
	for line := range strings.Lines(table) {
		fields := strings.Fields(line)
		if len(fields) < 4 || fields[3] != listening {
			continue
		}
		host, portHex, _ := strings.Cut(fields[1], ":")
		raw, _ := hex.DecodeString(host)
		for word := range slices.Chunk(raw, 4) {
			slices.Reverse(word) // the kernel prints each word in the CPU's byte order
		}
		address, ok := netip.AddrFromSlice(raw)
		port, err := strconv.ParseUint(portHex, 16, 16)
		if ok && err == nil && port != agent.Port {
			listeners = append(listeners, netip.AddrPortFrom(address.Unmap(), uint16(port)))
		}
	}
	return listeners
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
