//go:build linux

package lease

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"testing"
)

func TestAFolderStaysUntilItsLastLeaseEnds(t *testing.T) {
	dir := t.TempDir()
	first, firstErr := Hold(dir)
	second, secondErr := Hold(dir)
	if err := errors.Join(firstErr, secondErr); err != nil {
		t.Fatal(err)
	}
	for _, held := range []*Lease{first, second} {
		if err := Remove(dir); !errors.Is(err, ErrInUse) || !InUse(dir) {
			t.Fatalf("removing a folder in use gave %v", err)
		}
		if err := held.Close(); err != nil {
			t.Fatal(err)
		}
	}
	if err := Remove(dir); err != nil || InUse(dir) {
		t.Fatalf("removing an unused folder gave %v", err)
	}
	if _, err := Hold(dir); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a lease on a removed folder gave %v", err)
	}
}

func TestALeaseNeverGetsAHalfRemovedFolder(t *testing.T) {
	for range 200 {
		dir := t.TempDir()
		pages := filepath.Join(dir, "pages")
		if err := os.WriteFile(pages, nil, 0o600); err != nil {
			t.Fatal(err)
		}
		var remover sync.WaitGroup
		remover.Go(func() { _ = Remove(dir) })
		held, err := Hold(dir)
		remover.Wait()
		if err != nil {
			continue
		}
		if _, err := os.Stat(pages); errors.Join(err, held.Close()) != nil {
			t.Fatalf("under a lease: %v", err)
		}
	}
}
