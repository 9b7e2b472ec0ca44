//go:build linux

package gateway_test

import (
	"context"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/coder/websocket"
)

// slowStarts makes each machine take a second to start, and counts them.
func slowStarts(r *rig) *atomic.Int64 {
	var starts atomic.Int64
	r.config.Size, r.config.Max = 0, 4096
	r.source.Before = func(operation string, _ int) error {
		if operation == "start" {
			starts.Add(1)
			time.Sleep(time.Second)
		}
		return nil
	}
	r.start()
	r.create() // the first VM stands by even in a pool that keeps none
	starts.Store(0)
	return &starts
}

func TestNoVMIsStartedForAClientThatHasGivenUp(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		starts := slowStarts(r)
		var closing sync.WaitGroup
		for range 4 * runtime.GOMAXPROCS(0) {
			// The stock client does this when its reset times out, and then waits for the pool's own close.
			s := r.connect("/ws")
			s.send("reset", action{})
			s.write(`{"type":"close"}`)
			closing.Go(func() { _ = s.Close(websocket.StatusNormalClosure, "") })
		}
		closing.Wait()
		time.Sleep(time.Minute)
		// Those that were under way by then go on, and stand by.
		if got := starts.Load(); got > int64(runtime.GOMAXPROCS(0)) {
			t.Errorf("%d VMs were started", got)
		}
	})
}

func TestACrowdThatGivesUpWastesFewVMs(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		const clientPatience, window = 10 * time.Second, 100 * time.Second
		starts, began := slowStarts(r), time.Now()
		var finished atomic.Int64
		var clients sync.WaitGroup
		count := 4 * runtime.GOMAXPROCS(0) * int(clientPatience/time.Second)
		for i := range count {
			clients.Go(func() {
				time.Sleep(clientPatience * time.Duration(i+1) / time.Duration(count))
				for time.Since(began) < window {
					ctx, cancel := context.WithTimeout(t.Context(), clientPatience)
					s := r.connect("/ws")
					s.send("step", action{Sleep: 2 * time.Second})
					if _, _, err := s.Read(ctx); err == nil {
						finished.Add(1)
					}
					cancel()
					_ = s.CloseNow()
				}
			})
		}
		clients.Wait()
		if 10*finished.Load() < 9*starts.Load() {
			t.Errorf("%d episodes finished in %d VMs", finished.Load(), starts.Load())
		}
	})
}

func TestPatientClientsAreServedInTurnAndTheirVMsYield(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		slowStarts(r)
		r.create()
		if r.source.Yielded.Load() > 0 {
			t.Error("a VM yielded with no crowd")
		}
		var sockets []socket
		for range 6 * runtime.GOMAXPROCS(0) {
			s := r.connect("/ws")
			s.send("reset", action{})
			sockets = append(sockets, s)
			time.Sleep(time.Millisecond)
		}
		var machines []int
		for _, s := range sockets {
			machines = append(machines, s.read("observation").Data.Observation.Machine)
		}
		if !slices.IsSorted(machines) || r.source.Yielded.Load() == 0 {
			t.Errorf("they got the machines %v, of which %d yielded", machines, r.source.Yielded.Load())
		}
	})
}
