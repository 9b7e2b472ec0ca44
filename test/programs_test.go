//go:build linux

package test

import (
	"flag"
	"testing"
)

var withPrograms = flag.Bool("programs", false, "run the tests of large programs")

var programs = newFixture("programs", folder("testdata/programs"), "--memory", "1024")

func needPrograms(t *testing.T) {
	t.Helper()
	if !*withPrograms {
		t.Skip(`takes many minutes; "make test-programs" runs it`)
	}
	t.Parallel()
}

func TestChromiumBrowsesInARestoredVMAndInItsFork(t *testing.T) {
	needPrograms(t)
	p := startPool(t, programs, "-n", "0", "--egress", "none", "--guest-port", "8000", "--", "browser")
	parent := p.create()
	if seen := get[string](t, parent.URL+"/browse"); seen != "visit 1" {
		t.Errorf("the restored VM saw %q", seen)
	}
	for _, s := range append(p.fork(parent.ID, ""), parent) {
		if seen := get[string](t, s.URL+"/browse"); seen != "visit 2" {
			t.Errorf("after the fork, %s saw %q", s.ID, seen)
		}
	}
}

func TestTorchDrawsItsOwnNumbersUnlessSeeded(t *testing.T) {
	needPrograms(t)
	const firstOf42 = 0.8822692632675171
	draw := func(s session) float64 { return get[float64](t, s.URL+"/draw") }
	p := startPool(t, programs, "-n", "0", "--", "torch")
	a, b := p.create(), p.create()
	if draw(a) == draw(b) {
		t.Error("two restored VMs drew the same number")
	}
	if signature := get[string](t, a.URL+"/signature"); signature != "seed() -> int" {
		t.Errorf("the wrapper is %s", signature)
	}

	get[int](t, a.URL+"/seed")
	kept, reseeded := p.fork(a.ID, `{"reseed":false}`)[0], p.fork(a.ID, `{"reseed":true,"count":2}`)
	if x, y, z := draw(kept), draw(reseeded[0]), draw(reseeded[1]); x != firstOf42 || y == x || z == x || y == z {
		t.Errorf("a fork drew %v, and two that were reseeded %v and %v", x, y, z)
	}
	if drawn := draw(startPool(t, programs, "-n", "0", "--", "seeded torch").create()); drawn != firstOf42 {
		t.Errorf("a generator that was seeded before the snapshot drew %v", drawn)
	}
}
