//go:build linux

package test

import (
	"fmt"
	"testing"
)

// BenchmarkLargeFolder times making files in one folder of a guest. Ten times as many should take at most 15 times as long.
func BenchmarkLargeFolder(b *testing.B) {
	p, rows := startPoolOf(b, taskSet(b)+"/plain.microvm", "-n", "0"), timings{}
	for range *benchRuns {
		for _, count := range []int{1_500, 15_000} {
			s := p.createWith("")
			fill := func(folder string, files int) {
				p.sh(s.ID, fmt.Sprintf(`set -e; mkdir %[1]s; cd %[1]s; for i in $(seq %d); do : >file-$i; done`, folder, files))
			}
			fill("/warm", 100) // a new VM's first command is slow, which would flatter the ratio
			rows.time(fmt.Sprint(count), func() { fill("/large", count) })
			p.delete(s.ID)
		}
	}
	rows.report(b, [2]string{"15000", "1500"})
}
