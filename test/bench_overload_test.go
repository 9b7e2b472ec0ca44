//go:build linux

package test

import (
	"bytes"
	"context"
	"flag"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/coder/websocket"
)

var clientPatience = flag.Duration("patience", 4*time.Second, "how long a client of BenchmarkOverload waits for each reply")

// BenchmarkOverload compares a pool at its best with one that has four times the clients that it can serve.
// It can serve as many as it finishes episodes within a client's patience.
func BenchmarkOverload(b *testing.B) {
	pkg, action := measuredOrProbe()
	p := serving(vmCommand(b, "pool", pkg.path(b), "-n", "2").withOwnCache(buildCache("new")))
	rows := timings{}
	for range *benchRuns {
		var each []time.Duration
		for _, clients := range []int{runtime.NumCPU(), 2 * runtime.NumCPU()} {
			each = append(each, p.timePerEpisode(clients, action, 0, *clientPatience*3/2))
		}
		best := slices.Min(each)
		clients := int(4 * *clientPatience / best)
		rows.add("best", best)
		rows.add("crowd", p.timePerEpisode(clients, action, *clientPatience*3/2, *clientPatience*3))
		b.Logf("%d clients", clients)
	}
	// The rows are times, so this is the crowd's rate over the best.
	rows.report(b, [2]string{"best", "crowd"})
}

// timePerEpisode has clients play one episode after another, and gives up an episode whose reply is late.
// It returns the mean time between the ends of those that were finished in a window, which opens after a delay.
func (p poolProcess) timePerEpisode(clients int, action string, delay, window time.Duration) time.Duration {
	p.settle(2)
	opens := time.Now().Add(delay)
	ctx, cancel := context.WithDeadline(p.t.Context(), opens.Add(window))
	defer cancel()
	var mu sync.Mutex
	var ends []time.Time
	var playing sync.WaitGroup
	for i := range clients {
		playing.Go(func() {
			// Clients that came at one instant would all give up at one instant, too.
			time.Sleep(delay / 2 * time.Duration(i) / time.Duration(clients))
			for ctx.Err() == nil {
				if playImpatiently(ctx, p.base, action) == nil && time.Now().After(opens) {
					mu.Lock()
					ends = append(ends, time.Now())
					mu.Unlock()
				}
			}
		})
	}
	playing.Wait()
	if len(ends) == 0 {
		p.t.Fatalf("%d clients finished no episode; raise -patience", clients)
	} else if delay > 0 {
		return window / time.Duration(len(ends))
	}
	// The episodes that the window cut short are left out, with their time.
	return ends[len(ends)-1].Sub(opens) / time.Duration(len(ends))
}

func playImpatiently(ctx context.Context, base, action string) error {
	conn, _, err := websocket.Dial(ctx, base+"/ws", nil) //nolint:bodyclose // the library closes it
	if err != nil {
		return err
	}
	defer conn.CloseNow()
	conn.SetReadLimit(-1)
	exchange := func(request string) error {
		ctx, cancel := context.WithTimeout(ctx, *clientPatience)
		defer cancel()
		if err := conn.Write(ctx, websocket.MessageText, []byte(request)); err != nil {
			return err
		}
		_, reply, err := conn.Read(ctx)
		if err == nil && !bytes.Contains(reply, []byte(`"observation"`)) {
			return fmt.Errorf("got %s", reply)
		}
		return err
	}
	err = exchange(`{"type":"reset"}`)
	for step := 0; step < 10 && err == nil; step++ {
		err = exchange(`{"type":"step","data":` + action + `}`)
	}
	return err
}
