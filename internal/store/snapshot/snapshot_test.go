//go:build linux

package snapshot

import (
	"bytes"
	"os"
	"testing"

	"github.com/openenvvm/openenvvm/internal/store/cache"
)

func TestSnapshotsAreBuiltOnceAndEvictedOnlyWhenUnused(t *testing.T) {
	t.Setenv(cache.Variable, t.TempDir())
	t.Setenv(cache.LimitVariable, "100KiB")
	open := func(key string, wantBuilt bool) *Snapshot {
		t.Helper()
		s, err := Open(t.Context(), key, Builder{Build: func(dir string) error { return os.WriteFile(dir+"/memory", bytes.Repeat([]byte{1}, 64<<10), 0o600) }})
		if err != nil || s.Built != wantBuilt {
			t.Fatalf("%s: got %+v, %v; want built to be %v", key, s, err, wantBuilt)
		}
		return s
	}
	held := open("held", true)
	defer held.Close()
	_ = open("idle", true).Close()
	_ = open("idle", false).Close()
	last := open("last", true)
	_ = open("held", false).Close()

	if err := os.Truncate(last.Dir+"/memory", 1); err != nil {
		t.Fatal(err)
	}
	_ = last.Close()
	_ = open("last", true).Close()
	_ = open("idle", true).Close()
}
