//go:build linux

package snapshot

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/openenvvm/openenvvm/internal/host/identity"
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

func TestASnapshotOutlastsABootOnlyOnceItIsOnTheDisk(t *testing.T) {
	t.Setenv(cache.Variable, t.TempDir())
	boot := identity.Boot
	t.Cleanup(func() { identity.Boot = boot })
	var durable bool
	open := func(bootID string, wantBuilt bool) *Snapshot {
		t.Helper()
		identity.Boot = func() string { return bootID }
		s, err := Open(t.Context(), fmt.Sprint("key", durable), Builder{Durable: durable, Build: func(dir string) error { return os.WriteFile(dir+"/memory", []byte("pages"), 0o600) }})
		if err != nil || s.Built != wantBuilt {
			t.Fatalf("in the %s boot: got %+v, %v; want built to be %v", bootID, s, err, wantBuilt)
		}
		return s
	}
	_ = open("first", true).Close()
	_ = open("first", false).Close()
	s := open("second", true)
	err := errors.Join(os.Chtimes(s.Dir+"/"+bootSealFile(), time.Time{}, time.Now().Add(-2*writeBack)), s.Close(), os.WriteFile(s.Dir+"/"+HintPrefix+"any", nil, 0o600))
	if err != nil {
		t.Fatal(err)
	}
	_ = open("third", false).Close()

	durable = true
	_ = open("third", true).Close()
	_ = open("fourth", false).Close()
}
