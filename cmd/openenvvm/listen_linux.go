package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"
	"strings"
	"syscall"
)

// listen takes the port. It comes before any VM, so that a port in use is
// reported at once, and early clients wait rather than fail.
func (l listenAddress) listen(keepAlive net.KeepAliveConfig) (net.Listener, error) {
	address := net.JoinHostPort(strings.Trim(l.host, "[]"), strconv.Itoa(int(l.port)))
	listener, err := (&net.ListenConfig{KeepAliveConfig: keepAlive}).Listen(context.Background(), "tcp", address)
	switch {
	case errors.Is(err, syscall.EADDRINUSE):
		return nil, fmt.Errorf("port %d is already in use on %s; stop what listens there, or choose another --port", l.port, l.host)
	case errors.Is(err, syscall.EACCES):
		return nil, fmt.Errorf("port %d needs privileges; use sudo, or choose a --port from 1024 up", l.port)
	case err != nil:
		return nil, fmt.Errorf("cannot listen on %s: %w; --host must be an address of this machine", address, err)
	}
	return listener, nil
}
