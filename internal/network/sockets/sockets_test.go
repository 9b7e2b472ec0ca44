package sockets

import (
	"net/netip"
	"slices"
	"testing"
)

func TestSocketsTellConnectionsMadeFromThoseAccepted(t *testing.T) {
	s := parse(`sl local_address rem_address st
0: 00000000:1F40 00000000:0000 0A
1: 020010AC:1F40 010010AC:9000 01
2: 020010AC:9001 077100CB:01BB 01
3: 0100007F:9002 0100007F:1538 01
0: 00000000000000000000000001000000:0050 00000000000000000000000000000000:0000 0A`)
	address := netip.MustParseAddrPort
	if !slices.Equal(s.Listeners, []netip.AddrPort{address("0.0.0.0:8000"), address("[::1]:80")}) || !slices.Equal(s.Outbound, []netip.AddrPort{address("203.0.113.7:443")}) {
		t.Errorf("got %v", s)
	}
}
