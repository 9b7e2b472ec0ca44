package workdir

import (
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"testing"
)

func TestASweepSparesAFolderThatIsBeingMade(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(16)) // the kernel then interrupts a sweep at any point, even on few cores
	parent := t.TempDir()
	var makers sync.WaitGroup
	for range 16 {
		makers.Go(func() {
			for range 300 {
				dir, err := New(parent, "draft-")
				if err != nil {
					t.Error(err)
					return
				}
				path := filepath.Join(dir.Path, "work")
				err = os.WriteFile(path, nil, 0o600)
				Sweep(parent, "draft-")
				if _, lost := os.Stat(path); err != nil || lost != nil {
					t.Errorf("a folder in use was removed: %v, %v", err, lost)
				}
				_ = dir.Remove()
			}
		})
	}
	makers.Wait()
}

func TestASweepRemovesWhatAnyCrashLeaves(t *testing.T) {
	parent := t.TempDir()
	// The owners died before locking, while working, and while removing.
	for name, files := range map[string][]string{"draft-1": nil, "draft-2": {lockName, "work"}, "draft-3": {"work"}, "draft-mine": {"work"}} {
		if err := os.Mkdir(filepath.Join(parent, name), 0o700); err != nil {
			t.Fatal(err)
		}
		for _, file := range files {
			if err := os.WriteFile(filepath.Join(parent, name, file), nil, 0o600); err != nil {
				t.Fatal(err)
			}
		}
	}
	Sweep(parent, "draft-")
	if left, _ := os.ReadDir(parent); len(left) != 1 || left[0].Name() != "draft-mine" {
		t.Errorf("the sweep left %v", left)
	}
}
