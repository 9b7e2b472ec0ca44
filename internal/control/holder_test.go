//go:build linux

package control

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/store/cache"
)

func TestOnlyALiveHolderOfAnEarlierVersionIsOutdated(t *testing.T) {
	root := t.TempDir()
	t.Setenv(cache.Variable, root)
	version := func(dir string, memory int) *bundle.Bundle {
		return &bundle.Bundle{Dir: dir, Machine: bundle.Machine{MemoryMiB: memory}}
	}
	withdraw := Hold(Item{ID: "aa", Kind: Pool}, version("/a", 1))
	defer Hold(Item{ID: "bb", Kind: Pool}, version("/a", 2))()
	defer Hold(Item{ID: "cc", Kind: Run}, version("/other", 1))()
	if got := Outdated(version("/a", 2)); len(got) != 1 || got[0].ID != "aa" {
		t.Fatalf("the outdated are %+v", got)
	}

	// A process that is killed leaves its file, but not its lock.
	paths, _ := filepath.Glob(filepath.Join(root, "*-aa"))
	text, err := os.ReadFile(paths[0])
	withdraw()
	if err != nil || os.WriteFile(paths[0], text, 0o644) != nil {
		t.Fatal("the notice could not be copied")
	}
	if got := Outdated(version("/a", 2)); len(got) != 0 {
		t.Errorf("after the kill, the outdated are %+v", got)
	}
	Hold(Item{ID: "dd"}, version("/a", 2))()
	if _, err := os.Stat(paths[0]); err == nil {
		t.Error("the next holder left the dead one's notice")
	}
}
