//go:build linux

package gateway_test

import (
	"errors"
	"sync/atomic"
	"testing"
	"time"
)

// startingChild begins to fork a session that was played over HTTP, and returns a child that has no VM yet.
func startingChild(t *testing.T, r *rig, restoreFailure error) (child string, forked <-chan answer) {
	r.source.Before = func(operation string, _ int) error {
		switch operation {
		case "capture":
			time.Sleep(5 * time.Second)
		case "restore":
			return restoreFailure
		}
		return nil
	}
	r.start()
	// The first VM stands by even in a pool that keeps none.
	r.want(204, "DELETE", "/_vm/sessions/"+r.create(), "")
	time.Sleep(time.Minute)
	parent := r.create()
	r.post(at(parent, "/reset"), action{})
	r.post(at(parent, "/step"), action{Note: "inherited"})
	forked = r.begin("POST", "/_vm/sessions/"+parent+"/fork", "")
	time.Sleep(time.Second)
	listed := r.list()
	for _, s := range listed {
		if s.ID != parent && s.State == "starting" {
			return s.ID, forked
		}
	}
	t.Fatalf("no child is starting: %+v", listed)
	return "", nil
}

func TestASocketToAStartingChildWaitsForItsEpisode(t *testing.T) {
	// A standby VM has a socket opened ahead for its child to inherit, and one that is started on demand has none.
	for _, standby := range []int{0, 1} {
		simulate(t, func(t *testing.T, r *rig) {
			r.config.Size = standby
			child, forked := startingChild(t, r, nil)
			s := r.connect(at(child, "/ws"))
			if got := <-forked; got.status != 201 {
				t.Fatalf("the fork got %v", got)
			}
			if seen := s.step(action{}); seen.Note != "inherited" || seen.Steps != 2 {
				t.Errorf("the child saw %+v", seen)
			}
		})
	}
}

func TestAnEarlyResetOfAChildIsNotUndoneByTheFork(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		child, forked := startingChild(t, r, nil)
		reset := r.post(at(child, "/reset"), action{Note: "its own"})
		<-forked
		if seen := r.state(child); seen.Note != "its own" || seen.Machine != reset.Machine {
			t.Errorf("the reset saw %+v, and afterwards the child had %+v", reset, seen)
		}
	})
}

func TestAChildThatFailsToStartTellsItsSocket(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		child, forked := startingChild(t, r, errors.New("the VMM refused"))
		s := r.connect(at(child, "/ws"))
		wantPhrases(t, (<-forked).body, "the VMM refused")
		s.wantError("SESSION_ERROR", "ended")
		if listed := r.list(); len(listed) != 1 {
			t.Errorf("the fork left %+v", listed)
		}
	})
}

func TestAPanicEndsOnlyItsOwnEpisode(t *testing.T) {
	for operation, provoke := range map[string]func(*rig, socket){
		// A VM that has been idle gets its priority back on the socket's own goroutine.
		"set priority": func(_ *rig, victim socket) {
			victim.send("step", action{})
			victim.wantError("SESSION_ERROR", "a bug of its own")
		},
		"capture": func(r *rig, victim socket) {
			wantPhrases(r.t, r.want(502, "POST", "/_vm/sessions/"+victim.id+"/fork", ""), "a bug of its own")
		},
		"restore": func(r *rig, victim socket) {
			wantPhrases(r.t, r.want(502, "POST", "/_vm/sessions/"+victim.id+"/fork", ""), "a bug of its own")
		},
		"start":  func(r *rig, _ socket) { r.connect("/ws").reset(); time.Sleep(time.Second) },
		"resume": func(r *rig, _ socket) { r.connect("/ws").reset() },
	} {
		t.Run(operation, func(t *testing.T) {
			simulate(t, func(t *testing.T, r *rig) {
				var armed atomic.Bool
				r.source.Before = func(now string, _ int) error {
					if now == operation && armed.CompareAndSwap(true, false) {
						panic("planted")
					}
					return nil
				}
				r.start()
				victim, bystander := r.connect("/ws"), r.connect("/ws")
				victim.reset()
				bystander.step(action{Note: "unharmed"})
				time.Sleep(3 * time.Second)
				armed.Store(true)
				provoke(r, victim)
				wantPhrases(t, r.output(), "Recovered from a panic: planted")
				if seen := bystander.step(action{}); seen.Note != "unharmed" || victim.reset().Resets == 0 {
					t.Errorf("the bystander saw %+v", seen)
				}
			})
		})
	}
}

func TestASocketsIDWorksAsSoonAsItIsGiven(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		r.config.Max = 1
		r.start()
		holder, queued, deleted := r.create(), r.connect("/ws"), r.connect("/ws")
		wantPhrases(t, r.want(200, "GET", ofSession(queued.id, ""), ""), `"state":"starting"`)
		r.want(204, "DELETE", ofSession(deleted.id, ""), "")
		deleted.wantError("SESSION_ERROR", "ended")
		r.want(404, "GET", ofSession(deleted.id, ""), "")

		saved := r.begin("POST", ofSession(queued.id, "/checkpoints"), "")
		time.Sleep(time.Second)
		r.want(204, "DELETE", ofSession(holder, ""), "")
		if got := <-saved; got.status != 201 {
			t.Errorf("a call that waited for the session's slot got %v", got)
		}
	})
}
