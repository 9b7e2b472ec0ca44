// Package network gives each VM a network of its own: an anonymous namespace
// with a TAP device, through which the host dials in and relays egress. The
// host's own routes, firewall and sysctls are never touched.
package network

import (
	"fmt"
	"net/netip"
)

// Every VM has the same names and addresses, so that a snapshot fits any namespace.
const (
	TapName        = "tap0"
	GuestMAC       = "06:00:ac:10:00:02"
	GatewayMAC     = "06:00:ac:10:00:01"
	DefaultAddress = "172.16.0.2"
)

// Link is the addresses at the two ends of a TAP device.
type Link struct {
	Guest   netip.Prefix
	Gateway netip.Addr
}

// ParseLink returns the link on which the guest has address. It is a /24, in
// which the host takes the first address that is free.
func ParseLink(address string) (Link, error) {
	guest, err := netip.ParseAddr(address)
	if err != nil || !guest.Is4() || !guest.IsGlobalUnicast() || guest.As4()[0] == 0 || guest.As4()[3] == 0 || guest.As4()[3] == 255 {
		return Link{}, fmt.Errorf("%q is not an IPv4 address that a guest can have; give one such as %s", address, DefaultAddress)
	}
	link := Link{Guest: netip.PrefixFrom(guest, 24)}
	link.Gateway = link.Guest.Masked().Addr().Next()
	if link.Gateway == guest {
		link.Gateway = guest.Next()
	}
	return link, nil
}
