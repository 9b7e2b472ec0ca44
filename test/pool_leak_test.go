//go:build linux

package test

import (
	"flag"
	"fmt"
	"io/fs"
	"net/http"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
)

var episodes = flag.Int("episodes", 60, "how many episodes the leak test plays")

// footprint is what a pool holds of its host.
type footprint struct{ Processes, Descriptors, Goroutines, Files int }

func (p poolProcess) footprint(cache string) footprint {
	f := footprint{Processes: len(p.children()), Descriptors: int(p.metric("process_open_fds")), Goroutines: int(p.metric("go_goroutines"))}
	check(p.t, filepath.WalkDir(cache, func(path string, _ fs.DirEntry, _ error) error {
		// A snapshot gains the first two once. A file that is linked while it is hashed leaves a stale digest until a prune.
		if name := filepath.Base(path); name != "seal" && name != "hint-working-set" && filepath.Base(filepath.Dir(path)) != "digests" {
			f.Files++
		}
		return nil
	}))
	return f
}

// restingFootprint is that of a new pool, once it has its standby VMs and has started one VMM ahead.
func (p poolProcess) restingFootprint(cache string, size int) footprint {
	p.settle(size)
	var last footprint
	eventually(p.t, "the pool to rest", func() bool {
		time.Sleep(300 * time.Millisecond * time.Duration(*slowdown))
		previous := last
		last = p.footprint(cache)
		return last.Processes == size+1 && last.Files == previous.Files
	})
	return last
}

// wantFootprint waits, since a pool frees things off the sessions' path.
func (p poolProcess) wantFootprint(cache string, want footprint) {
	p.t.Helper()
	var got footprint
	for deadline := time.Now().Add(time.Minute * time.Duration(*slowdown)); time.Now().Before(deadline); time.Sleep(100 * time.Millisecond) {
		got = p.footprint(cache)
		if got.Processes == want.Processes && got.Files == want.Files && got.Descriptors <= want.Descriptors && got.Goroutines <= want.Goroutines {
			p.t.Logf("before: %+v; after: %+v", want, got)
			return
		}
	}
	p.t.Errorf("the pool began with %+v, and ends with %+v", want, got)
}

func TestPoolLeaksNothing(t *testing.T) {
	t.Parallel()
	cache := t.TempDir()
	process := vmCommand(t, "pool", probe.path(t), "-n", "2").withOwnCache(cache).start()
	p := poolProcess{process, process.url()}
	before := p.restingFootprint(cache, 2)

	plays := []func(){
		func() { s := p.connect(); s.reset(); s.step(`{}`); s.write(`{"type":"close"}`); _ = s.CloseNow() },
		func() { _ = p.connect().CloseNow() },
		func() { s := p.connect(); s.reset(); s.write(`{"type":"step","data":{"sleep":"1h"}}`); s.abort() },
		func() {
			s := p.connect()
			s.reset()
			check(t, syscall.Kill(p.describe(s.id).PID, syscall.SIGKILL))
			s.exchange(`{"type":"state"}`)
			s.abort()
		},
		func() {
			id := rpc(t, p.base, "openenv/session/create", "").Result.SessionID
			s := connect(t, fmt.Sprint(p.base, "/ws?session_id=", id))
			s.reset()
			s.abort()
			rpc(t, p.base, "openenv/session/close", id)
		},
		func() { s := p.create(); call[any](t, http.MethodPut, s.URL+"/file?path=/work/f", "x"); p.delete(s.ID) },
	}
	var played atomic.Int64
	var players sync.WaitGroup
	for range 4 {
		players.Go(func() {
			for n := int(played.Add(1)); n <= *episodes / *slowdown; n = int(played.Add(1)) {
				plays[n%len(plays)]()
			}
		})
	}
	players.Wait()
	p.settle(2)
	p.wantFootprint(cache, before)
}
