package validate

import (
	"strings"
	"testing"

	"github.com/openenvvm/openenvvm/internal/text/report"
)

func TestAFaultInDockerExcusesOnlyWhatItHides(t *testing.T) {
	checks := func(names string) (all []report.Check) {
		for name := range strings.FieldsSeq(names) {
			all = append(all, report.Check{Name: name})
		}
		return all
	}
	for _, c := range []struct{ inDocker, inVM, want string }{
		{"", "snapshot", "snapshot"},
		{"episode", "boot", "boot"},
		{"episode", "episode memory", ""},
		{"boot", "episode", ""},
		{"rewards", "rewards memory", "memory"},
	} {
		if got := onlyInVM(checks(c.inDocker), checks(c.inVM)); got != c.want {
			t.Errorf("%+v gave %q", c, got)
		}
	}
}
