package network

import (
	"net/netip"
	"testing"
)

// A stranger's package writes this text.
func FuzzAPackagesEgressNeverReachesTheHostsNetworks(f *testing.F) {
	for _, text := range []string{"public", "0.0.0.0/0", "169.254.169.254,*.example.org", "::ffff:10.0.0.1", "127.0.0.1/32,"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		policy, err := ParseEgress(text)
		for _, address := range []string{"127.0.0.1", "169.254.169.254", "10.0.0.1"} {
			if err == nil && policy.allows(netip.MustParseAddr(address), true, false) {
				t.Errorf("%s is allowed", address)
			}
		}
	})
}
