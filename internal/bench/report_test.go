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
	s.add(cell{toVM, inPool, 1}, 10)
	s.add(cell{toVM, inPool, 8}, 15)
	result := Result{Name: "<b>\x1b[2J", Rows: s.rows()}
	if want := (Row{Measure: "first_reset", Name: dockerRun, Live: 1, Unit: "ms", Median: 1050, P95: 1900, Min: 100, Max: 2000, Samples: 20}); result.Rows[0] != want {
		t.Errorf("got %+v", result.Rows[0])
	}
	if got := result.ratios(); !slices.Equal(got, []Ratio{{"first reset: docker run / restored run", 21}, {"time to a VM: 8 live / 1 live", 1.5}}) {
		t.Errorf("got %+v", got)
	}
	report := Report{Emulated: true, Results: []Result{result}}
	for _, text := range []string{report.Text(), report.SVG()} {
		if strings.Contains(text, "\x1b") || !strings.Contains(text, "EMULATED") {
			t.Errorf("got %s", text)
		}
	}
	if err := xml.Unmarshal([]byte(report.SVG()), new(any)); err != nil {
		t.Error(err)
	}
}
