package digest

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/openenvvm/openenvvm/internal/store/cache"
)

func TestAWriteDuringALinkIsNoticed(t *testing.T) {
	t.Setenv(cache.Variable, t.TempDir())
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	path := filepath.Join(t.TempDir(), "disk")
	writer, err := os.Create(path)
	check(err)
	defer writer.Close()
	write := func(text string) error {
		_, err := writer.WriteAt([]byte(text), 0)
		return errors.Join(err, os.Chtimes(path, time.Time{}, time.Unix(1, 0)))
	}
	check(write("good"))
	file, err := os.Open(path)
	check(err)
	defer file.Close()
	before, _, err := Of(t.Context(), file)
	check(err)
	time.Sleep(20 * time.Millisecond) // the kernel's clock for files is coarse
	check(keepMemo(file, func() error { return errors.Join(os.Link(path, path+"2"), write("evil")) }))
	if after, _, err := Of(t.Context(), file); err != nil || after == before {
		t.Errorf("the changed file has its old digest: %v", err)
	}
}

func TestAMemoGoesWithItsFilesLastLink(t *testing.T) {
	t.Setenv(cache.Variable, t.TempDir())
	first, second, lone := t.TempDir(), t.TempDir(), t.TempDir()
	hashNew(t, filepath.Join(first, "disk"))
	hashNew(t, filepath.Join(lone, "disk"))
	if err := errors.Join(Link(first+"/disk", second+"/disk"), Link(first+"/disk", second+"/twin")); err != nil {
		t.Fatal(err)
	}
	for i, dir := range []string{first, second, lone} {
		if err := RemoveAll(dir); err != nil || countMemos() != 2-i {
			t.Errorf("removal %d left %d memos: %v", i+1, countMemos(), err)
		}
	}
}

func TestASweepRemovesOnlyOldMemos(t *testing.T) {
	t.Setenv(cache.Variable, t.TempDir())
	old := hashNew(t, filepath.Join(t.TempDir(), "disk"))
	hashNew(t, filepath.Join(t.TempDir(), "disk"))
	if err := errors.Join(os.Chtimes(old, time.Time{}, time.Now().Add(-2*memoLife)), Sweep()); err != nil {
		t.Fatal(err)
	}
	if _, err := os.Stat(old); err == nil || countMemos() != 1 {
		t.Errorf("the sweep left %d memos, and the old one gives %v", countMemos(), err)
	}
}

// hashNew writes a file, and returns the path of its memo.
func hashNew(t *testing.T, path string) string {
	t.Helper()
	if err := os.WriteFile(path, []byte(path), 0o600); err != nil {
		t.Fatal(err)
	}
	file, err := os.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	if _, _, err := Of(t.Context(), file); err != nil {
		t.Fatal(err)
	}
	info, _ := file.Stat()
	dir, _ := cache.Dir(cachePart)
	return memoOf(dir, info)
}

func countMemos() int {
	dir, _ := cache.Dir(cachePart)
	memos, _ := filepath.Glob(filepath.Join(dir, "[0-9a-f]*"))
	return len(memos)
}
