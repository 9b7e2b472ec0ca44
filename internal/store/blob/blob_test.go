package blob

import (
	"errors"
	"io"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/openenvvm/openenvvm/internal/store/cache"
)

func digest(digit string) string { return strings.Repeat(digit, 64) }

func TestABlobIsFetchedOnceAndResumed(t *testing.T) {
	t.Setenv(cache.Variable, t.TempDir())
	cut := errors.New("cut")
	if _, err := Open(t.Context(), digest("a"), "", func(path string) error { return errors.Join(os.WriteFile(path, []byte("half"), 0o600), cut) }); !errors.Is(err, cut) {
		t.Fatal(err)
	}
	var fetches atomic.Int64
	var readers sync.WaitGroup
	for range 8 {
		readers.Go(func() {
			b, err := Open(t.Context(), digest("a"), "", func(path string) error {
				fetches.Add(1)
				start, _ := os.ReadFile(path)
				return os.WriteFile(path, append(start, " and half"...), 0o600)
			})
			if err != nil {
				t.Error(err)
				return
			}
			defer b.Close()
			if text, _ := io.ReadAll(b); string(text) != "half and half" {
				t.Errorf("got %q", text)
			}
		})
	}
	readers.Wait()
	if fetches.Load() != 1 {
		t.Errorf("it was fetched %d times", fetches.Load())
	}
	if _, err := Open(t.Context(), "../"+digest("a")[3:], "", nil); err == nil {
		t.Error("a digest led out of the cache")
	}
}

func TestOnlyBlobsThatAreNotOpenAreEvicted(t *testing.T) {
	t.Setenv(cache.Variable, t.TempDir())
	t.Setenv(cache.LimitVariable, "10")
	open := func(digit string) *Blob {
		b, err := Open(t.Context(), digest(digit), digit, func(path string) error { return os.WriteFile(path, make([]byte, 8), 0o600) })
		if err != nil {
			t.Fatal(err)
		}
		return b
	}
	defer open("a").Close()
	Forget(digest("a"))
	if err := errors.Join(open("b").Close(), Evict()); err != nil {
		t.Fatal(err)
	}
	if left := List(); len(left) != 1 || left[0].Label != "a" {
		t.Errorf("these are left: %+v", left)
	}
}
