package relay

import (
	"errors"
	"net"
	"syscall"
)

// isSpent reports a connection that is over in both directions, and has no error left to give.
// Linux tells only one call of a reset, so a read that comes after a failed write sees a plain end.
func isSpent(conn net.Conn) (spent bool) {
	socket, ok := conn.(syscall.Conn)
	if !ok {
		return false
	}
	if raw, err := socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { // it fails only once conn is closed
			if _, err := syscall.Getpeername(int(fd)); errors.Is(err, syscall.ENOTCONN) {
				pending, _ := syscall.GetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_ERROR)
				spent = pending == 0
			}
		})
	}
	return spent
}
