//go:build linux

package gateway_test

import (
	"context"
	"testing"
	"time"
)

func TestADrainWaitsForTheSharedVM(t *testing.T) {
	for step, want := range map[time.Duration]int{20 * time.Second: 200, forever: 502} {
		simulate(t, func(t *testing.T, r *rig) {
			r.start()
			stepped := r.begin("POST", "/step", encode(action{Sleep: step}))
			time.Sleep(time.Second)
			began := time.Now()
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			r.gateway.Drain(ctx)
			took := time.Since(began)
			r.stop()
			if got := <-stepped; got.status != want || took > min(step, time.Minute+time.Second) {
				t.Errorf("a step of %v got %v, and the drain took %v", step, got, took)
			}
		})
	}
}

func TestADrainLetsEpisodesFinishAndStartsNone(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		r.config.FreshOnReset = true
		r.start()
		s := r.connect("/ws")
		s.reset()
		drained := make(chan struct{})
		go func() { r.gateway.Drain(t.Context()); close(drained) }()
		time.Sleep(time.Second)
		r.want(503, "GET", "/health", "")
		r.want(503, "POST", "/_vm/sessions/"+s.id+"/fork", "")
		r.connect("/ws").wantError("CAPACITY_REACHED", "shutting down")
		s.step(action{})
		s.send("reset", action{})
		s.wantError("CAPACITY_REACHED", "shutting down")
		s.write(`{"type":"close"}`)
		<-drained
		r.stop()
		wantPhrases(t, r.output(), s.id+": environment closed after 1 steps")
	})
}
