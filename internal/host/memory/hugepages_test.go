//go:build linux

package memory

import (
	"os/exec"
	"testing"
)

func TestAChildHasHugePagesOnlyIfItIsStartedWithThem(t *testing.T) {
	enabled := func(way func(func() error) error) int64 {
		var status []byte
		if err := way(func() (err error) { status, err = exec.Command("cat", "/proc/self/status").Output(); return err }); err != nil {
			t.Fatal(err)
		}
		setting, _ := parseField(status, "THP_enabled:")
		return setting
	}
	usual := enabled(func(start func() error) error { return start() })
	if without, with := enabled(WithoutHugePages), enabled(WithHugePages); without != 0 || with != usual {
		t.Errorf("THP_enabled is %d without them and %d with them, and usually %d", without, with, usual)
	}
}
