//go:build linux

package vm

import (
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

func TestAStockHandsOutOrDiscardsEachItemOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var mu sync.Mutex
		var discarded []int
		s := &stock[int]{atRest: 1, limit: 3, isFit: func(n int) bool { return n != 1 }, discard: func(n int) {
			mu.Lock()
			defer mu.Unlock()
			discarded = append(discarded, n)
		}}
		wantDiscarded := func(when string, want ...int) {
			t.Helper()
			synctest.Wait()
			if slices.Sort(discarded); !slices.Equal(discarded, want) {
				t.Errorf("%s, %v were discarded; want %v", when, discarded, want)
			}
		}
		slowly := func(n int) func() (int, error) {
			return func() (int, error) { time.Sleep(time.Duration(n) * time.Millisecond); return n, nil }
		}
		for n := range 4 {
			s.refill(slowly(1 + n))
		}
		time.Sleep(time.Second)
		s.put(5)
		wantDiscarded("with no room", 5)
		if got, _ := s.take(); got != 2 {
			t.Errorf("took %d, want the oldest that is fit", got)
		}
		s.put(6)
		time.Sleep(2 * restAfter)
		wantDiscarded("at rest", 1, 3, 5)

		s.refill(slowly(7))
		s.close()
		s.put(8)
		wantDiscarded("once closed", 1, 3, 5, 6, 7, 8)
		if got, found := s.take(); found {
			t.Errorf("took %d from a stock that is closed", got)
		}
	})
}
