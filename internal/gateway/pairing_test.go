//go:build linux

package gateway_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/coder/websocket"
)

const initialized = `{"jsonrpc":"2.0","method":"notifications/initialized"}`

func TestANotificationHoldsNothingUp(t *testing.T) {
	for path, notification := range map[string]string{"/mcp": initialized, "/ws": `{"type":"mcp","data":` + initialized + `}`} {
		t.Run(path, func(t *testing.T) {
			simulate(t, func(_ *testing.T, r *rig) {
				r.start()
				s := r.connect(path)
				s.write(notification)
				time.Sleep(time.Second)
				r.fork(s.id)
				r.want(201, "POST", "/_vm/sessions/"+s.id+"/checkpoints", "")
				if path == "/ws" {
					s.write(`{"type":"close"}`)
					s.wantClosed(websocket.StatusNormalClosure)
				}
			})
		})
	}
}

func TestANotificationOverHTTPTakesNobodysReply(t *testing.T) {
	for _, answered := range []bool{false, true} {
		t.Run(fmt.Sprint("answered=", answered), func(t *testing.T) {
			simulate(t, func(t *testing.T, r *rig) {
				r.source.AnswersNotifications = answered
				r.start()
				s := r.connect("/ws")
				s.reset()
				notified := r.begin("POST", "/mcp", call(nil, "notifications/initialized", s.id, action{}))
				time.Sleep(time.Second)
				s.send("step", action{Tag: "mine"})
				if got := <-notified; got != (answer{202, ""}) {
					t.Errorf("the notification got %v", got)
				}
				if seen := s.read("observation").Data.Observation; seen.Tag != "mine" {
					t.Errorf("the step got %+v", seen)
				}
			})
		})
	}
}

func TestACallOverHTTPWithNoIDIsStillAnswered(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		r.start()
		s := r.connect("/ws")
		s.reset()
		if got := r.rpc(call(nil, "tools/call", s.id, action{Tag: "mine"})); got.ID != nil || got.Result.Observation.Tag != "mine" {
			t.Errorf("the call got %+v", got)
		}
	})
}

func TestCallsWithOneIDGetTheirOwnReplies(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		r.start()
		s := r.connect("/mcp")
		s.write(call(1, "tools/call", "", action{Tag: "slow", Sleep: 5 * time.Second}))
		time.Sleep(time.Second)
		quick, slow := r.rpc(call(1, "tools/call", s.id, action{Tag: "quick"})), decode[rpcReply](t, s.readText())
		if quick.Result.Observation.Tag != "quick" || slow.Result.Observation.Tag != "slow" || quick.ID != 1.0 || slow.ID != 1.0 {
			t.Errorf("HTTP got %+v, and the socket %+v", quick, slow)
		}
	})
}

func TestAForkNeverComesInMidStep(t *testing.T) {
	slow := action{Note: "finished", Sleep: 20 * time.Second}
	reporting := slow
	reporting.Progress = true
	for name, step := range map[string]func(r *rig, id string){
		"after progress on /ws": func(r *rig, id string) {
			s := r.connect(at(id, "/ws"))
			s.send("step", reporting)
			s.read("progress")
		},
		"after progress on /mcp": func(r *rig, id string) {
			s := r.connect(at(id, "/mcp"))
			s.write(call("a", "tools/call", "", reporting))
			wantPhrases(r.t, s.readText(), "notifications/progress")
		},
		"after progress over HTTP": func(r *rig, id string) {
			r.begin("POST", at(id, "/step"), encode(reporting))
			time.Sleep(time.Second)
		},
		"whose client timed out":                func(r *rig, id string) { r.giveUp(at(id, "/step"), encode(slow)) },
		"whose client timed out after progress": func(r *rig, id string) { r.giveUp(at(id, "/step"), encode(reporting)) },
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T, r *rig) {
				r.start()
				id := r.create()
				step(r, id)
				if seen := r.state(r.fork(id)); seen.Note != "finished" {
					t.Errorf("the child has %+v", seen)
				}
			})
		})
	}
}

func TestANewSocketGetsNothingThatWasMeantForTheLast(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		r.start()
		id := r.create()
		first := r.connect(at(id, "/ws"))
		first.send("step", action{Sleep: 5 * time.Second})
		first.send("step", action{Progress: true})
		time.Sleep(time.Second)
		second := r.connect(at(id, "/ws"))
		first.wantError("SESSION_ERROR", "another socket")
		if seen := second.step(action{Tag: "mine"}); seen.Tag != "mine" || seen.Steps != 3 {
			t.Errorf("the new socket got %+v", seen)
		}
	})
}
