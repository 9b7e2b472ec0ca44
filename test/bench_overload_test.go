//go:build linux

package test

import (
	"bytes"
	"context"
	"flag"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/coder/websocket"
	"golang.org/x/sync/errgroup"
)

var clientPatience = flag.Duration("patience", 4*time.Second, "how long a client of BenchmarkOverload waits for each reply")

// BenchmarkOverload compares a pool at its best with one that has four times the clients that it can serve.
// It can serve as many as it finishes episodes within a client's patience.
func BenchmarkOverload(b *testing.B) {
	pkg, action := measuredOrProbe()
	p := serving(vmCommand(b, "pool", pkg.path(b), "-n", "2").withOwnCache(buildCache("new")))
	rows := timings{}
	for range *benchRuns {
		best := min(p.timeEpisodes(runtime.NumCPU(), action), p.timeEpisodes(2*runtime.NumCPU(), action))
		clients := int(4 * *clientPatience / best)
		rows.add("best", best)
		rows.add("crowd", p.timeCrowd(clients, action))
		b.Logf("%d clients", clients)
	}
	// The rows are times, so this is the crowd's rate over the best.
	rows.report(b, [2]string{"best", "crowd"})
}

// timeEpisodes returns the time for each of some episodes that a few clients play. None is cut short, so no work goes uncounted.
func (p poolProcess) timeEpisodes(clients int, action string) time.Duration {
	p.settle(2)
	count, began := 6*runtime.NumCPU(), time.Now()
	var playing errgroup.Group
	playing.SetLimit(clients)
	for range count {
		playing.Go(func() error { return playImpatiently(p.t.Context(), p.base, action) })
	}
	if err := playing.Wait(); err != nil {
		p.t.Fatalf("even %d clients were not served; raise -patience: %v", clients, err)
	}
	return time.Since(began) / time.Duration(count)
}

// timeCrowd has clients play one episode after another, and give up any whose reply is late.
// It returns the time for each that was finished, once clients have begun to give up.
func (p poolProcess) timeCrowd(clients int, action string) time.Duration {
	p.settle(2)
	opens, window := time.Now().Add(*clientPatience*3/2), *clientPatience*3
	ctx, cancel := context.WithDeadline(p.t.Context(), opens.Add(window))
	defer cancel()
	var finished atomic.Int64
	var playing sync.WaitGroup
	for i := range clients {
		playing.Go(func() {
			// Clients that came at one instant would all give up at one instant, too.
			time.Sleep(*clientPatience * time.Duration(i) / time.Duration(clients))
			for ctx.Err() == nil {
				if playImpatiently(ctx, p.base, action) == nil && time.Now().After(opens) {
					finished.Add(1)
				}
			}
		})
	}
	playing.Wait()
	if finished.Load() == 0 {
		p.t.Fatalf("%d clients finished no episode", clients)
	}
	return window / time.Duration(finished.Load())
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
