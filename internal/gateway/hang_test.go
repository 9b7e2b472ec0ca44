//go:build linux

package gateway_test

import (
	"strings"
	"testing"
	"time"
)

func TestAResetAbandonsAStepThatHangs(t *testing.T) {
	hung := action{Sleep: forever}
	for name, hang := range map[string]func(r *rig, id string){
		"over HTTP":                    func(r *rig, id string) { r.begin("POST", at(id, "/step"), encode(hung)) },
		"over HTTP, whose client left": func(r *rig, id string) { r.giveUp(at(id, "/step"), encode(hung)) },
		"on an earlier socket":         func(r *rig, id string) { r.connect(at(id, "/ws")).send("step", hung) },
		"with a message half written": func(r *rig, id string) {
			s := r.connect(at(id, "/ws"))
			s.send("step", hung)
			s.send("step", action{Pad: strings.Repeat("x", 1<<20)})
		},
		"that a fork waits for": func(r *rig, id string) {
			r.connect(at(id, "/ws")).send("step", hung)
			time.Sleep(time.Second)
			forked := r.begin("POST", "/_vm/sessions/"+id+"/fork", "")
			r.t.Cleanup(func() { wantPhrases(r.t, (<-forked).body, "session_lost") })
		},
	} {
		for way, reset := range map[string]func(r *rig, id string) observation{
			"a socket": func(r *rig, id string) observation { return r.connect(at(id, "/ws")).reset() },
			"HTTP":     func(r *rig, id string) observation { return r.post(at(id, "/reset"), action{}) },
		} {
			t.Run(name+", by "+way, func(t *testing.T) {
				simulate(t, func(t *testing.T, r *rig) {
					r.config.FreshOnReset, r.config.Size = true, 0
					r.start()
					id := r.create()
					first := r.post(at(id, "/reset"), action{})
					hang(r, id)
					time.Sleep(time.Second)
					second := reset(r, id)
					time.Sleep(time.Minute)
					if running := r.source.Running(); second.Machine == first.Machine || len(running) != 1 || r.failures("vm_lost") != 0 {
						t.Errorf("the resets saw %+v and %+v, and %d VMs run", first, second, len(running))
					}
				})
			})
		}
	}
}

func TestAResetKeepsTheOrderOfItsOwnSocket(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		r.config.FreshOnReset = true
		r.start()
		s := r.connect("/ws")
		s.reset()
		s.send("step", action{Sleep: time.Second, Tag: "slow"})
		s.send("reset", action{Tag: "second"})
		s.send("step", action{Sleep: forever})
		s.send("reset", action{Tag: "third"})
		tags := []string{s.read("observation").Data.Observation.Tag, s.read("observation").Data.Observation.Tag}
		s.wantError("SESSION_ERROR", "abandoned")
		if got := strings.Join(append(tags, s.read("observation").Data.Observation.Tag), " "); got != "slow second third" {
			t.Errorf("the replies were %s", got)
		}
	})
}

func TestAClientThatLeavesABacklogFreesItsSlot(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		r.config.FreshOnReset = true
		r.start()
		for _, backlog := range []struct {
			kind string
			action
		}{{"reset", action{}}, {"step", action{Pad: strings.Repeat("x", 100<<10)}}} {
			s := r.connect("/ws")
			s.reset()
			s.send("step", action{Sleep: forever})
			for range 3 {
				s.send(backlog.kind, backlog.action)
			}
			check(t, s.CloseNow())
			time.Sleep(5 * time.Second)
			if listed := r.list(); len(listed) != 0 {
				t.Fatalf("after a backlog of %ss, the pool still has %+v", backlog.kind, listed)
			}
		}
	})
}
