package doctor

import (
	"strings"
	"testing"
	"testing/fstest"
	"time"

	"github.com/openenvvm/openenvvm/internal/host/identity"
	"github.com/openenvvm/openenvvm/internal/text/report"
)

func TestSlowCreationGetsOnlyTheRemediesThatAreSafe(t *testing.T) {
	const slow = 20 * time.Millisecond
	for _, c := range []struct {
		took                               time.Duration
		kernel, hugePages, mounts, cpu     string
		adviseMount, adviseNeverSplitPages bool
	}{
		{slow, "6.1.0-18-amd64", "N", "cgroup2 rw", "Not affected", true, true},
		{slow, "6.8.0", "Y", "cgroup2 rw", "KVM: Mitigation: Split huge pages", true, false},
		{slow, "6.1.0", "never", "cgroup2 rw", "Not affected", false, false},
		{slow, "6.1.0", "Y", "cgroup2 rw,favordynmods", "Not affected", false, false},
		{slow, "5.10.0", "Y", "cgroup2 rw", "Not affected", false, false},
		{time.Millisecond, "6.1.0", "Y", "cgroup2 rw", "Not affected", false, false},
	} {
		got := checkCreation(c.took, identity.Linux{Release: c.kernel}, fstest.MapFS{
			"sys/module/kvm/parameters/nx_huge_pages":              {Data: []byte(c.hugePages)},
			"proc/self/mountinfo":                                  {Data: []byte(c.mounts)},
			"sys/devices/system/cpu/vulnerabilities/itlb_multihit": {Data: []byte(c.cpu)},
		})
		if (got.Status == report.Warn) != c.adviseMount || strings.Contains(got.Remedy, "favordynmods") != c.adviseMount || strings.Contains(got.Remedy, "=never") != c.adviseNeverSplitPages {
			t.Errorf("%+v: got %+v", c, got)
		}
	}
}
