//go:build linux

package pool_test

import (
	"strings"
	"testing"
	"time"
)

func TestExceptionsAreLoggedAndHideNoLaterCrash(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		r.config.KeepFailed = 1
		r.start()
		clumsy, crashing := r.player(), r.player()
		for range 20 {
			if _, err := clumsy.exchange(request{"step", action{Raise: true}}); err == nil {
				t.Fatal("the step did not raise")
			}
		}
		logged := 0
		for _, entry := range r.logged.AllEntries() {
			if entry.Data["session"] == clumsy.ID && strings.Contains(entry.Message, "step raised an exception: it was asked to") {
				logged++
			}
		}
		if shown := len(clumsy.LastVM().Journal.Entries()); logged != 5 || shown != 5 {
			t.Errorf("of 20 exceptions the log has %d, and the session's own %d; want 5", logged, shown)
		}

		check(t, crashing.attach())
		crashing.socket.Send(request{"step", action{Raise: true}}.message())
		_, _ = crashing.receive()
		_, err := crashing.exchange(request{"step", action{HangUp: "drop"}})
		check(t, err)
		time.Sleep(time.Minute)
		clumsy.Close()
		crashing.Close()
		time.Sleep(time.Minute)
		kept := r.source.Kept()
		for _, e := range kept {
			if e.Exception != (e.ID == clumsy.ID) || e.Exception == strings.Contains(e.Cause, "broke off") {
				t.Errorf("it kept %+v", e)
			}
		}
		if len(kept) != 2 {
			t.Errorf("it kept %d episodes", len(kept))
		}
	})
}
