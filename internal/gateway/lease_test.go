//go:build linux

package gateway_test

import (
	"context"
	"testing"
	"time"
)

func leasePath(id string) string { return "/_vm/sessions/" + id + "/lease" }

func TestALeasedSessionLastsExactlyAsLongAsItsConnection(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		r.config.IdleTimeout = 10 * time.Second
		r.start()
		dropped, deleted := r.create(), r.create()
		ctx, drop := context.WithCancel(t.Context())
		go r.try(ctx, "POST", leasePath(dropped), "")
		ended := r.begin("POST", leasePath(deleted), "{}")
		time.Sleep(time.Minute)
		if sessions := r.list(); len(sessions) != 2 {
			t.Errorf("after six idle time-outs there are %v", sessions)
		}
		drop()
		r.want(204, "DELETE", "/_vm/sessions/"+deleted, "")
		time.Sleep(time.Second)
		if sessions, got := r.list(), <-ended; len(sessions) != 0 || got.status != 200 {
			t.Errorf("there are %v, and the lease gave %v", sessions, got)
		}
	})
}

func TestALeaseHoldsThroughAPeer(t *testing.T) {
	peers := startPeers(t, 1, 1)
	id := peers[0].create()
	for _, p := range peers {
		if p.pool.Status().Sessions > 0 {
			continue
		}
		ctx, drop := context.WithTimeout(t.Context(), time.Second)
		defer drop()
		p.try(ctx, "POST", leasePath(id), "")
	}
	eventually(t, "the session to end", func() bool { return len(peers[0].list()) == 0 })
}
