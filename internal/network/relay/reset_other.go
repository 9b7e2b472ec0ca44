//go:build !linux

package relay

import "net"

func isSpent(net.Conn) bool { return false }
