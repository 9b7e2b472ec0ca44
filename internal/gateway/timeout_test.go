//go:build linux

package gateway_test

import (
	"testing"
	"time"
)

func TestStepTimeoutEndsTheEpisodeWithItsName(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		r.config.StepTimeout, r.config.KeepFailed = 10*time.Second, 8
		r.start()
		s, hung := r.connect("/ws"), action{Sleep: forever}

		// Neither a slow reset nor the wait behind earlier steps counts.
		s.send("reset", action{Sleep: 20 * time.Second})
		for range 3 {
			s.send("step", action{Sleep: 9 * time.Second})
		}
		for range 4 {
			s.read("observation")
		}
		s.send("step", hung)
		s.wantError("SESSION_ERROR", "--step-timeout of 10s")
		if state := r.describe(s.id).State; state != "failed" || s.reset().Resets != 1 {
			t.Errorf("the session was %s, or its reset brought no new VM", state)
		}

		wantPhrases(t, r.rpc(call(1, "tools/call", s.id, hung)).Error.Message, "--step-timeout")
		wantPhrases(t, r.want(502, "POST", at(r.create(), "/step"), encode(hung)), "session_lost", "--step-timeout")
		time.Sleep(time.Second)
		if counted, kept := r.failures("step_timeout"), r.source.Kept(); counted != 3 || len(kept) != 3 {
			t.Errorf("%d were counted, and these kept: %+v", counted, kept)
		}
	})
}
