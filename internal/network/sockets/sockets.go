// Package sockets reads the kernel's tables of TCP sockets. It imports little, since a guest's agent needs it.
package sockets

import (
	"encoding/hex"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
)

// Table is the TCP sockets of a network namespace.
type Table struct {
	Listeners []netip.AddrPort
	// Outbound are the peers of the connections that were made to other machines.
	Outbound []netip.AddrPort
}

// Read reads the tables in a folder such as /proc/net.
func Read(dir string) Table {
	v4, _ := os.ReadFile(dir + "/tcp")
	v6, _ := os.ReadFile(dir + "/tcp6") // the kernel may have no IPv6
	return parse(string(v4) + string(v6))
}

func parse(table string) (s Table) {
	const established, listening = "01", "0A"
	var connections [][2]netip.AddrPort
	for line := range strings.Lines(table) {
		switch fields := strings.Fields(line); {
		case len(fields) < 4:
		case fields[3] == listening:
			s.Listeners = append(s.Listeners, parseAddress(fields[1]))
		case fields[3] == established:
			connections = append(connections, [2]netip.AddrPort{parseAddress(fields[1]), parseAddress(fields[2])})
		}
	}
	for _, ends := range connections {
		local, peer := ends[0], ends[1]
		accepted := slices.ContainsFunc(s.Listeners, func(l netip.AddrPort) bool { return l.Port() == local.Port() })
		if !accepted && !peer.Addr().IsLoopback() && peer.Addr() != local.Addr() && !slices.Contains(s.Outbound, peer) {
			s.Outbound = append(s.Outbound, peer)
		}
	}
	return s
}

func parseAddress(text string) netip.AddrPort {
	host, portHex, _ := strings.Cut(text, ":")
	raw, _ := hex.DecodeString(host)
	for word := range slices.Chunk(raw, 4) {
		slices.Reverse(word) // the kernel prints each word in the CPU's byte order
	}
	address, _ := netip.AddrFromSlice(raw)
	port, _ := strconv.ParseUint(portHex, 16, 16)
	return netip.AddrPortFrom(address.Unmap(), uint16(port))
}
