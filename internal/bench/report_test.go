package bench

import (
	"encoding/xml"
	"slices"
	"strings"
	"testing"
)

func TestSamplesBecomeRowsAndRatios(t *testing.T) {
	var s samples
	for i := range 20 {
		s.add(cell{firstReset, dockerRun, 1}, float64(20-i)*100)
	}
	s.add(cell{firstReset, restoredRun, 1}, 50)
	for _, run := range [][2]float64{{8, 16}, {12, 14}} {
		s.add(cell{toVM, inPool, 1}, run[0])
		s.add(cell{toVM, inPool, 8}, run[1])
	}
	result := Result{Name: "<b>\x1b[2J", Rows: s.rows()}
	if want := (Row{Measure: "first_reset", Name: dockerRun, Live: 1, Unit: "ms", Median: 1050, P95: 1900, Min: 100, Max: 2000, Samples: 20}); result.Rows[0] != want {
		t.Errorf("got %+v", result.Rows[0])
	}
	if got := result.ratios(s); !slices.Equal(got, []Ratio{{"first reset: docker run / restored run", 21, 0, 0}, {"time to a VM: 8 live / 1 live", 1.5, 1.167, 2}}) {
		t.Errorf("got %+v", got)
	}
	report := Report{Emulated: true, Results: []Result{result}}
	for _, text := range []string{report.Text(), report.SVG(), report.Markdown()} {
		if strings.Contains(text, "\x1b") || !strings.Contains(text, "EMULATED") {
			t.Errorf("got %s", text)
		}
	}
	if err := xml.Unmarshal([]byte(report.SVG()), new(any)); err != nil {
		t.Error(err)
	}
}

func TestMarkdownNamesTheHostAndHasARowForEachFigure(t *testing.T) {
	var s samples
	s.add(cell{firstReset, coldVM, 1}, 9000)
	s.add(cell{firstReset, restoredRun, 1}, 30)
	result := Result{Name: "a|<b>", Rows: s.rows()}
	result.Ratios = result.ratios(s)
	report := Report{VMM: "firecracker", VMMVersion: "1.16.1", CPU: "QEMU TCG CPU", CPUs: 2, Kernel: "6.12.1", Nested: true, Results: []Result{result}}
	for _, want := range []string{
		"firecracker 1.16.1, on KVM under NESTED EMULATION; 2 x QEMU TCG CPU; Linux 6.12.1", `### a\|&lt;b&gt;`,
		"(ms) | cold VM | 1 | 9000 | 9000 | 9000 to 9000 | 1 |\n|  | restored run | 1 | 30 |", "| first reset: cold VM / restored run | 300 |",
	} {
		if got := report.Markdown(); !strings.Contains(got, want) {
			t.Errorf("%q is missing from %s", want, got)
		}
	}
}
