package launch

import (
	"errors"
	"testing"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/network"
)

func TestASessionMayOnlyNarrowItsEgress(t *testing.T) {
	for _, c := range []struct {
		operator, own, session string
		want                   error
	}{
		{"", "", "none", nil},
		{"", "", "public", nil},
		{"", "", "example.com,192.0.2.0/24", nil},
		{"*.example.com,10.0.0.0/8", "none", "a.example.com,*.b.example.com,10.1.0.0/16", nil},
		{"", "none", "example.com", ErrWiderEgress},
		{"none", "", "public", ErrWiderEgress},
		{"example.com", "", "*.example.com", ErrWiderEgress},
		{"*.example.com", "", "badexample.com", ErrWiderEgress},
		{"example.com", "", "192.0.2.1", ErrWiderEgress},
		{"10.1.0.0/16", "", "10.0.0.0/8", ErrWiderEgress},
		{"", "", "10.0.0.1", ErrWiderEgress},
		{"100.64.0.0/10", "", "100.100.100.200", ErrWiderEgress},
		{"", "", "not a host", ErrBadRequest},
	} {
		options := Options{HostPorts: []uint16{81}}
		if c.operator != "" {
			policy, _ := network.ParseEgress(c.operator)
			policy.Private, options.Egress = policy.Listed, &policy
		}
		pkg := &bundle.Bundle{Machine: bundle.Machine{MemoryMiB: 256, VCPUs: 1}, Metadata: bundle.Metadata{Egress: c.own}}
		narrowed, err := options.With(Request{Egress: c.session}, pkg)
		if !errors.Is(err, c.want) {
			t.Errorf("%+v gave %v", c, err)
		} else if policy, _ := narrowed.Policy(pkg.Metadata); err == nil && (len(policy.HostPorts) == 0) != (c.session == "none") {
			t.Errorf("%+v gave %+v", c, policy)
		}
	}
}

func TestARequestForAnImpossibleVMIsRefused(t *testing.T) {
	pkg := &bundle.Bundle{Machine: bundle.Machine{MemoryMiB: 256, VCPUs: 1}}
	for _, r := range []Request{{MemoryMiB: 1}, {VCPUs: -1}, {VCPUs: 99}, {DiskMiB: 1}, {DiskMiB: 1 << 30}, {Env: map[string]string{"": "x"}}, {Env: map[string]string{"A": "\x00"}}} {
		if _, err := (Options{}).With(r, pkg); !errors.Is(err, ErrBadRequest) {
			t.Errorf("%+v gave %v", r, err)
		}
	}
}

func TestATaskStartsWithItsOwnEgressAndMayHaveThatOfAnyPhase(t *testing.T) {
	pkg := &bundle.Bundle{Machine: bundle.Machine{MemoryMiB: 256, VCPUs: 1}, Metadata: bundle.Metadata{Egress: "none", EgressLimit: "a.example,b.example"}}
	first, err := Options{}.Policy(pkg.Metadata)
	if err != nil || !first.Offline() || len(first.Widest().Names) != 2 {
		t.Errorf("it starts with %+v, %v", first, err)
	}
	for egress, want := range map[string]error{"b.example": nil, AllAllowed: nil, "c.example": ErrWiderEgress, "public": ErrWiderEgress} {
		options, err := Options{}.With(Request{Egress: egress}, pkg)
		if !errors.Is(err, want) || err == nil && len(options.Egress.Widest().Names) != 2 {
			t.Errorf("%s gave %+v, %v", egress, options.Egress, err)
		}
	}
}
