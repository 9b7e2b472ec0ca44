//go:build linux

package gateway_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/coder/websocket"

	"github.com/openenvvm/openenvvm/internal/pool/machine/machinetest"
	"github.com/openenvvm/openenvvm/internal/pool/paused"
	"github.com/openenvvm/openenvvm/internal/store/cache"
)

// simulatePausing is simulate, for a pool that pauses and whose sessions outlast it.
func simulatePausing(t *testing.T, test func(*testing.T, *rig)) {
	simulate(t, func(t *testing.T, r *rig) {
		r.allowPauses()
		test(t, r)
	})
}

func (r *rig) allowPauses() {
	r.config.Paused = paused.Config{Quota: 1 << 30, IdleTimeout: 24 * time.Hour, Pool: "here"}
}

func ofSession(id, route string) string { return "/_vm/sessions/" + id + route }

func (r *rig) pause(id string) {
	r.t.Helper()
	if got := decode[sessionView](r.t, r.want(200, "POST", ofSession(id, "/pause"), "")); got.State != "paused" || got.PID != 0 {
		r.t.Errorf("a pause gave %+v", got)
	}
}

func (r *rig) wantStates(want string, ids ...string) {
	r.t.Helper()
	var states []string
	for _, id := range ids {
		states = append(states, r.describe(id).State)
	}
	if got := strings.Join(states, " "); got != want {
		r.t.Errorf("the sessions are %s, want %s", got, want)
	}
}

func (r *rig) machineOf(id string) *machinetest.Machine {
	r.t.Helper()
	for _, m := range r.source.Running() {
		if m.PID() == r.describe(id).PID {
			return m
		}
	}
	r.t.Fatalf("%s has no machine", id)
	return nil
}

func (r *rig) wantGone(id, reason string, phrases ...string) {
	r.t.Helper()
	wantPhrases(r.t, r.want(404, "GET", ofSession(id, ""), ""), append(phrases, `"reason":"`+reason+`"`)...)
}

// restart stops the pool as a signal does, with no time for its drain, and starts another.
func (r *rig) restart() {
	r.gateway.HandOver(r.t.Context())
	r.stop()
	r.start()
}

func savedFiles(t *testing.T, id, pattern string) []string {
	root, err := cache.Dir("sessions")
	check(t, err)
	paths, _ := filepath.Glob(filepath.Join(root, "*", id, pattern))
	return paths
}

func TestAPausedSessionKeepsItsEpisodeAndItsSocket(t *testing.T) {
	simulatePausing(t, func(t *testing.T, r *rig) {
		r.config.Size = 0
		r.start()
		s := r.connect("/ws")
		s.reset()
		r.want(204, "PUT", ofSession(s.id, "/egress"), `{"egress":"none"}`)
		s.send("step", action{Note: "before", Sleep: time.Minute})
		time.Sleep(time.Second)
		for range 2 {
			r.pause(s.id)
		}
		s.read("observation")
		time.Sleep(10 * time.Minute)
		if status := r.pool.Status(); status.Sessions != 0 || status.Paused != 1 || status.VMs != 0 || status.PausedBytes == 0 || len(r.list()) != 1 {
			t.Errorf("the pool has %+v", status)
		}
		if seen := s.step(action{}); seen.Note != "before" || seen.Steps != 2 || !r.machineOf(s.id).Egress().Offline() {
			t.Errorf("after the pause a step saw %+v, or the network is back", seen)
		}
		r.pause(s.id)
		if child := r.fork(s.id); r.state(child).Steps != 2 || strings.Contains(r.output(), "environment closed") {
			t.Error("a fork of the paused session lost steps, or the pause closed the environment")
		}
		r.pause(s.id)
		check(t, s.CloseNow())
		time.Sleep(time.Second)
		if left := savedFiles(t, s.id, ""); len(left) > 0 || r.pool.Status().PausedBytes != 0 {
			t.Errorf("%v is left", left)
		}
	})
}

func TestAPauseWaitsForCommandsAndCutsOnlyWaits(t *testing.T) {
	simulatePausing(t, func(t *testing.T, r *rig) {
		r.start()
		id := r.create()
		r.want(201, "POST", ofSession(id, "/processes"), `{"command":["sleep","1000h"]}`)
		waited := r.begin("POST", ofSession(id, "/processes/1/wait"), "")
		awaited := r.begin("POST", ofSession(id, "/exec"), `{"command":["await"]}`)
		time.Sleep(time.Second)
		pausing := r.begin("POST", ofSession(id, "/pause"), "")
		time.Sleep(time.Second)
		r.want(204, "PUT", ofSession(id, "/files?path=/go"), "what the command waits for")
		if a, b, c := <-awaited, <-pausing, <-waited; a.status != 200 || b.status != 200 || c.status != 503 || !strings.Contains(c.body, `"interrupted"`) {
			t.Errorf("the command got %v, the pause %v and the wait %v", a, b, c)
		}
		wantPhrases(t, r.want(200, "GET", ofSession(id, "/processes/1"), ""), `"running":true`)

		// These overlap, so that one is always under way.
		ctx, stop := context.WithCancel(t.Context())
		defer stop()
		for range 3 {
			time.Sleep(300 * time.Millisecond)
			go func() {
				for ctx.Err() == nil {
					if got := r.try(ctx, "POST", ofSession(id, "/exec"), `{"command":["sleep","1s"]}`); got.status != 200 && ctx.Err() == nil {
						t.Errorf("a command got %v", got)
						return
					}
				}
			}()
		}
		r.want(200, "POST", ofSession(id, "/pause"), "")
		time.Sleep(5 * time.Second)
	})
}

func TestOnlyWhatRestsIsPausedAfterAWhile(t *testing.T) {
	simulatePausing(t, func(_ *testing.T, r *rig) {
		r.config.PauseAfter, r.config.IdleTimeout, r.config.Paused.IdleTimeout = 10*time.Second, 5*time.Minute, time.Hour
		r.start()
		resting, attached, computing, called := r.create(), r.connect("/ws"), r.create(), r.create()
		r.machineOf(computing).SetWorking(true)
		r.begin("POST", ofSession(called, "/exec"), `{"command":["sleep","1m"]}`)
		time.Sleep(9 * time.Second)
		r.wantStates("running running running running", resting, attached.id, computing, called)
		time.Sleep(4 * time.Second)
		r.wantStates("paused paused running running", resting, attached.id, computing, called)
		attached.reset()
		r.machineOf(computing).SetWorking(false)
		time.Sleep(8 * time.Second)
		r.wantStates("running running", attached.id, computing)
		time.Sleep(50 * time.Minute)
		r.wantStates("paused paused paused", resting, computing, called)
		time.Sleep(15 * time.Minute)
		r.wantGone(resting, "idle", "1h0m0s")
	})
}

func TestAResumeInAFullPoolPausesAnIdleSessionAndComesFirst(t *testing.T) {
	simulatePausing(t, func(t *testing.T, r *rig) {
		r.config.Max = 1
		r.start()
		first := r.create()
		r.post(at(first, "/step"), action{Note: "first"})
		r.pause(first)
		second := r.create()
		third := r.begin("POST", "/_vm/sessions", "")
		time.Sleep(5 * time.Second)
		for range 3 {
			if r.state(first).Note != "first" || r.state(second).Note != "" {
				t.Error("the sessions were mixed up")
			}
		}
		if got := <-third; got.status != 503 || strings.Contains(got.body, "retry") {
			t.Errorf("a new session in a full pool got %v", got)
		}
		r.machineOf(second).SetWorking(true)
		time.Sleep(2 * time.Second)
		wantPhrases(t, r.want(503, "GET", at(first, "/state"), ""), "stays paused", `"retry":true`)
		r.wantStates("paused running", first, second)
	})
}

func TestIdleSessionsArePausedBeforeAnEpisodeIsEnded(t *testing.T) {
	simulatePausing(t, func(t *testing.T, r *rig) {
		r.source.Memory, r.config.Size = 1000<<20, 0
		r.source.Before = func(operation string, _ int) error {
			if operation == "capture" {
				time.Sleep(3 * time.Second)
			}
			return nil
		}
		r.start()
		ids := []string{r.create(), r.create(), r.create()}
		for _, id := range ids {
			r.post(at(id, "/step"), action{Grow: 200 << 20})
			time.Sleep(5 * time.Second)
		}
		r.begin("POST", ofSession(ids[2], "/exec"), `{"command":["sleep","100s"]}`)
		r.post(at(ids[2], "/step"), action{Grow: 230 << 20})
		time.Sleep(10 * time.Second)
		r.wantStates("paused running running", ids...)
		// Its memory is that of another which is idle.
		if r.state(ids[0]).Grown != 200<<20 || r.failures("host_memory") != 0 {
			t.Error("an episode was lost")
		}
		r.wantStates("running paused running", ids...)
		r.pause(ids[0])
		r.post(at(ids[2], "/step"), action{Grow: 500 << 20})
		time.Sleep(2 * time.Second)
		r.wantStates("paused paused failed", ids...)
	})
}

func TestAPauseThatFailsLeavesTheSessionRunning(t *testing.T) {
	simulatePausing(t, func(t *testing.T, r *rig) {
		var fault error
		r.source.Before = func(operation string, _ int) error {
			if operation == "capture" {
				return fault
			}
			return nil
		}
		r.source.Disk, r.config.Paused.Quota = 2<<30, 600<<20
		r.start()
		s := r.connect("/ws")
		refused := func(status int, words string) {
			t.Helper()
			before := s.step(action{})
			wantPhrases(t, r.want(status, "POST", ofSession(s.id, "/pause"), ""), words)
			if after := s.step(action{}); after.Machine != before.Machine || after.Steps != before.Steps+1 || len(savedFiles(t, s.id, "*")) > 0 {
				t.Errorf("%s: the episode went from %+v to %+v, or files are left", words, before, after)
			}
		}
		fault = syscall.ENOSPC
		refused(507, "no space left")
		fault = errors.New("the VMM refused")
		refused(502, "the VMM refused")
		fault = nil
		other := r.create()
		r.post(at(other, "/step"), action{Write: 1770 << 20})
		refused(507, "a pause needs")
		r.want(204, "DELETE", ofSession(other, ""), "")
		s.step(action{Write: 700 << 20})
		refused(507, "--pause-quota")
	})
}

func TestADamagedSessionIsLostAndKeepsItsEgress(t *testing.T) {
	simulatePausing(t, func(t *testing.T, r *rig) {
		r.start()
		here, inherited, unreadable, left := r.create(), r.create(), r.create(), r.create()
		for _, id := range []string{here, inherited, unreadable, left} {
			r.post(at(id, "/step"), action{Note: "right"})
			r.want(204, "PUT", ofSession(id, "/egress"), `{"egress":"none"}`)
			r.pause(id)
			path := savedFiles(t, id, "*/machine.json")[0]
			text, err := os.ReadFile(path)
			check(t, errors.Join(err, os.WriteFile(path, []byte(strings.Replace(string(text), "right", "wrong", 1)), 0)))
		}
		wantLost := func(id string) {
			t.Helper()
			wantPhrases(t, r.want(502, "GET", at(id, "/state"), ""), "session_lost", "damaged", `"fault":"host"`)
			r.wantStates("failed", id)
		}
		wantLost(here)
		check(t, os.Truncate(savedFiles(t, unreadable, "record.json")[0], 10))
		r.restart()
		r.wantGone(here, "damaged")
		wantLost(inherited)
		if r.post(at(inherited, "/reset"), action{}); !r.machineOf(inherited).Egress().Offline() {
			t.Error("a reset brought the network back")
		}
		wantPhrases(t, r.want(502, "GET", ofSession(unreadable, ""), ""), "session_lost", "damaged")
		r.want(204, "DELETE", ofSession(unreadable, ""), "")
		r.wantGone(unreadable, "deleted")
		check(t, os.RemoveAll(savedFiles(t, left, "")[0]))
		r.wantGone(left, "damaged", "removed")
	})
}

func TestTheNextPoolHasEachSessionOrSaysWhyNot(t *testing.T) {
	simulatePausing(t, func(t *testing.T, r *rig) {
		r.config.Max = 12
		r.start()
		kept, working, deleted, lost, hung, bySocket := r.create(), r.create(), r.create(), r.create(), r.create(), r.connect("/ws")
		tools := r.rpc(call(1, "openenv/session/create", "", action{})).Result.SessionID
		s := r.connect(at(kept, "/ws"))
		s.reset()
		r.want(204, "DELETE", ofSession(deleted, ""), "")
		r.source.Crash(r.describe(lost).PID)
		r.begin("POST", at(hung, "/step"), encode(action{Sleep: forever}))
		short := r.begin("POST", ofSession(working, "/exec"), `{"command":["sleep","5s"]}`)
		long := r.begin("POST", ofSession(working, "/exec"), `{"command":["sleep","1h"],"id":"long"}`)
		s.send("step", action{Note: "kept", Sleep: 5 * time.Second})
		time.Sleep(time.Second)

		handedOver := make(chan int)
		go func() { handedOver <- r.gateway.HandOver(t.Context()) }()
		time.Sleep(time.Second)
		wantPhrases(t, r.want(503, "POST", ofSession(working, "/exec"), `{"command":["new"]}`), `"retry":true`)
		wantPhrases(t, r.want(503, "POST", "/_vm/sessions", ""), `"retry":true`)
		s.read("observation")
		if n, a, b := <-handedOver, <-short, <-long; n != 3 || a.status != 200 || !strings.Contains(b.body, `"interrupted"`) {
			t.Errorf("%d were paused, and the commands got %v and %v", n, a, b)
		}
		var stopping sync.WaitGroup
		stopping.Go(r.stop)
		s.wantClosed(websocket.StatusServiceRestart)
		bySocket.wantError("CAPACITY_REACHED", "shutting down")
		stopping.Wait()
		time.Sleep(time.Minute)

		r.source.SetPackage(machinetest.DefaultName, 2)
		r.start()
		if listed := r.list(); len(listed) != 3 || listed[0].State != "paused" || r.pool.Status().Paused != 3 || r.describe(kept).Steps != 1 {
			t.Errorf("the next pool lists %+v", listed)
		}
		if seen := r.connect(at(kept, "/ws")).step(action{}); seen.Note != "kept" || r.rpc(call(2, "tools/call", tools, action{})).Result.Observation.Steps != 1 {
			t.Errorf("a step saw %+v, or a tool call failed", seen)
		}
		wantPhrases(t, r.want(200, "POST", ofSession(kept, "/exec"), `{"command":["package"]}`), "fake@1")
		r.wantGone(deleted, "deleted")
		r.wantGone(lost, "lost", "stopped unexpectedly")
		r.wantGone(hung, "restarted", "still under way")
		r.wantGone("none", "unknown")

		// This pool ends with no time to pause any, and what was resumed must not go back to how it was.
		r.stop()
		r.start()
		r.wantGone(kept, "restarted")
		r.wantStates("paused", working)
	})
}

func TestTwoPoolsOnOneCacheNeverShareASession(t *testing.T) {
	simulatePausing(t, func(t *testing.T, r *rig) {
		other, private := newRig(t), newRig(t)
		other.allowPauses()
		private.allowPauses()
		other.config.Paused.Pool, private.config.Paused.Pool = "there", ""
		r.start()
		other.start()
		private.start()
		id, own := r.create(), private.create()
		private.pause(own)
		r.pause(id)
		other.wantGone(id, "elsewhere")
		r.restart()
		private.restart()
		if len(private.list()) != 0 || len(other.list()) != 1 || len(savedFiles(t, own, "")) > 0 {
			t.Error("a private pool took a session or left one, or another does not see the orphan")
		}
		a, b := r.begin("GET", at(id, "/state"), ""), other.begin("GET", at(id, "/state"), "")
		if got := []answer{<-a, <-b}; got[0].status+got[1].status != 200+404 || !strings.Contains(fmt.Sprint(got), "elsewhere") {
			t.Errorf("the two pools answered %v", got)
		}
	})
}

func TestADrainWaitsForPausedEpisodesOnlyIfTheyHaveSockets(t *testing.T) {
	simulatePausing(t, func(t *testing.T, r *rig) {
		r.start()
		s := r.connect("/ws")
		r.pause(s.id)
		r.pause(r.create())
		drained := make(chan struct{})
		go func() { r.gateway.Drain(t.Context()); close(drained) }()
		time.Sleep(time.Minute)
		select {
		case <-drained:
			t.Error("the drain did not wait")
		default:
		}
		s.step(action{})
		s.write(`{"type":"close"}`)
		<-drained
	})
}
