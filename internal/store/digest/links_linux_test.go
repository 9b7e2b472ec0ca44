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
