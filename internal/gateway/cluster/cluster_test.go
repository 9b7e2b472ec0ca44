package cluster

import (
	"net/netip"
	"strings"
	"testing"
)

func FuzzIDsNameTheirOwner(f *testing.F) {
	for _, text := range []string{"10.244.1.7:8000", "[fd00::7]:1", "aaaaaaaaaaaaaaaaaaaaaaaaaa.7f000001401faaaa/../status"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if _, named := Owner(text); named && strings.ContainsAny(text, "/?#% ") {
			t.Error("an id that could change a URL was accepted")
		}
		if self, err := netip.ParseAddrPort(text); err == nil && self.Addr().Zone() == "" {
			c, _ := New("peer:1", self, "key", nil)
			if owner, _ := Owner(strings.Repeat("a", 26) + c.Suffix); owner != self {
				t.Errorf("the owner is %v", owner)
			}
		}
	})
}

func TestAProofOpensOnlyItsOwnAddressWithItsOwnKey(t *testing.T) {
	here, there := netip.MustParseAddrPort("10.0.0.1:8000"), netip.MustParseAddrPort("10.0.0.2:8000")
	c, _ := New("peer:1", here, "key", nil)
	peer, _ := New("peer:1", there, "key", nil)
	stranger, _ := New("peer:1", there, "other", nil)
	if !c.IsProof(peer.proof(here)) || c.IsProof(c.proof(there)) || c.IsProof(stranger.proof(here)) {
		t.Error("the wrong proofs were taken")
	}
}
