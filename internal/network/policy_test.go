package network

import (
	"net/netip"
	"slices"
	"testing"
)

func policyOf(t *testing.T, text string, private bool) Policy {
	policy, err := ParseEgress(text)
	if err != nil {
		t.Fatal(err)
	}
	policy.Private = private
	return policy
}

// These tests ask the policy alone, and send nothing.
func TestNoNameOrRangeReachesCloudMetadata(t *testing.T) {
	for _, policy := range []Policy{{}, policyOf(t, "example.com,0.0.0.0/0", true), policyOf(t, "169.254.169.254", false)} {
		for _, address := range []string{"169.254.169.254", "169.254.170.2", "100.100.100.200", "168.63.129.16", "192.0.0.192", "127.0.0.1", "0.0.0.0"} {
			if policy.allows(netip.MustParseAddr(address), true, false) {
				t.Errorf("%+v allows %s", policy, address)
			}
		}
	}
}

func TestPolicyDecidesOnTheAddress(t *testing.T) {
	for _, c := range []struct {
		policy           Policy
		address          string
		named, own, want bool
	}{
		{Policy{}, "203.0.113.1", false, false, true},
		{Policy{}, "203.0.113.1", false, true, false},
		{Policy{}, "172.16.0.2", true, false, false},
		{policyOf(t, "none", true), "203.0.113.1", false, false, false},
		{policyOf(t, "example.com", true), "10.0.0.1", true, false, true},
		{policyOf(t, "example.com", false), "10.0.0.1", true, false, false},
		{policyOf(t, "203.0.113.9/24", false), "203.0.113.1", false, false, true},
	} {
		if c.policy.allows(netip.MustParseAddr(c.address), c.named, c.own) != c.want {
			t.Errorf("%+v is wrong", c)
		}
	}
}

func TestPolicyAllowsOnlyListedNames(t *testing.T) {
	policy := policyOf(t, "Example.com., *.bücher.test", false)
	for name, want := range map[string]bool{"EXAMPLE.com.": true, "a.example.com": false, "a.b.xn--bcher-kva.test.": true, "xn--bcher-kva.test": false, "notexample.com": false} {
		if policy.allowsName(name) != want {
			t.Errorf("%s: want %v", name, want)
		}
	}
}

func TestSocketsTellConnectionsMadeFromThoseAccepted(t *testing.T) {
	s := parseSockets(`sl local_address rem_address st
0: 00000000:1F40 00000000:0000 0A
1: 020010AC:1F40 010010AC:9000 01
2: 020010AC:9001 077100CB:01BB 01
3: 0100007F:9002 0100007F:1538 01
0: 00000000000000000000000001000000:0050 00000000000000000000000000000000:0000 0A`)
	parse := netip.MustParseAddrPort
	if !slices.Equal(s.Listeners, []netip.AddrPort{parse("0.0.0.0:8000"), parse("[::1]:80")}) || !slices.Equal(s.Outbound, []netip.AddrPort{parse("203.0.113.7:443")}) {
		t.Errorf("got %v", s)
	}
}
