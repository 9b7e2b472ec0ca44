//go:build linux

package test

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// These test what is done for speed, and assert nothing of how fast it is.

func TestASessionGetsAVMMThatWasStartedAheadAndNothingOfTheLast(t *testing.T) {
	t.Parallel()
	p := startPool(t, probe, "-n", "0")
	// The first VM stands by even in such a pool, and the second is what starts a VMM ahead.
	p.delete(p.create().ID)
	p.delete(p.create().ID)
	spare := func() int {
		p.settle(0)
		eventually(t, "a VMM to be started ahead", func() bool { return len(p.children()) == 1 })
		return p.children()[0]
	}
	var groups []string
	const episodes = 5
	for range episodes {
		ahead, s := spare(), p.connect()
		if seen := s.reset(); seen.Resets != 1 || seen.Note != "" {
			t.Errorf("the episode began with %+v", seen)
		}
		own := p.describe(s.id)
		if own.PID != ahead {
			t.Errorf("the session has the VMM %d, and %d was started ahead", own.PID, ahead)
		}
		wantStatus(t, http.StatusTeapot, http.MethodGet, own.URL+"/file?path=/work/left", "")
		call[any](t, http.MethodPut, own.URL+"/file?path=/work/left", "behind")
		s.step(`{"note":"left behind"}`)
		groups = append(groups, cgroupOf(t, own.PID, "memory"))
		s.abort()
	}
	if slices.Sort(groups); len(slices.Compact(groups)) == episodes {
		t.Error("no cgroup, and so no namespace, was used again")
	}

	check(t, syscall.Kill(spare(), syscall.SIGKILL))
	p.connect().reset()
}

func TestTheFirstResetsPagesAreRecordedOnce(t *testing.T) {
	t.Parallel()
	o := operator{t, t.TempDir()}
	p := o.startPool("-n", "0")
	recorded := func() []string { return cached(o.cache, "snapshots/*/hint-working-set") }
	if len(recorded()) > 0 {
		t.Error("a working set was recorded before any reset")
	}
	p.connect().reset()
	eventually(t, "the working set", func() bool { return len(recorded()) == 1 })
	first := read(t, recorded()[0])
	p.signal(syscall.SIGKILL)
	p.wait()

	again := o.startPool("-n", "0")
	s := again.connect()
	s.reset()
	s.step(`{}`)
	if first == "" || read(t, recorded()[0]) != first || strings.Contains(again.output(), "Booting") {
		t.Errorf("the snapshot or its working set was made again: %s", again.output())
	}
}

// roomy has the memory for an episode that takes 200 MiB.
var roomy = []string{"-n", "0", "--memory", "512"}

func privateMiB(t testing.TB, pid int) int {
	kib, err := strconv.Atoi(regexp.MustCompile(`RssAnon:\s*(\d+)`).FindStringSubmatch(read(t, fmt.Sprintf("/proc/%d/status", pid)))[1])
	check(t, err)
	return kib >> 10
}

// growAndFree returns how long the host waited for four fifths of what the episode had taken.
func growAndFree(t testing.TB, p poolProcess, s socket) time.Duration {
	const mib = 200
	pid := p.describe(s.id).PID
	before := privateMiB(t, pid)
	s.step(fmt.Sprintf(`{"grow":%d}`, mib))
	peak, began := privateMiB(t, pid), time.Now()
	if peak-before < mib*9/10 {
		t.Fatalf("the VM grew only from %d to %d MiB", before, peak)
	}
	s.step(`{"free":true}`)
	eventually(t, "the memory to come back", func() bool { return peak-privateMiB(t, pid) >= mib*4/5 })
	return time.Since(began)
}

func TestFreedMemoryComesBackAndCanBeForkedOnceUsedAgain(t *testing.T) {
	t.Parallel()
	needFirecracker(t)
	p := startPool(t, probe, roomy...)
	s := p.connect()
	s.reset()
	growAndFree(t, p, s)
	s.step(`{"grow":100}`)
	child := connect(t, p.fork(s.id, "")[0].URL+"/ws")
	for _, each := range []socket{child, s} {
		if seen := each.step(`{"verify":true}`); seen.Intact != 100 {
			t.Errorf("%d of 100 MiB are as they were written", seen.Intact)
		}
	}
}

// BenchmarkFreedMemory times how soon four fifths of 200 MiB come back, from the request that frees them.
func BenchmarkFreedMemory(b *testing.B) {
	needFirecracker(b)
	p, rows := startPool(b, probe, roomy...), timings{}
	for range *benchRuns {
		s := p.connect()
		s.reset()
		rows.add("returned", growAndFree(b, p, s))
		s.abort()
		p.settle(0)
	}
	rows.report(b)
}

// BenchmarkPrefetch times run's first reset from a snapshot that is not in the page cache, with and without its working set.
func BenchmarkPrefetch(b *testing.B) {
	pkg, _ := measuredOrProbe()
	cache, rows := buildCache("new"), timings{}
	play := func(row string) {
		p := vmCommand(b, "run", pkg.path(b)).withOwnCache(cache)
		rows.time(row, func() { connect(b, p.start().url()+"/ws").reset() })
		p.signal(syscall.SIGTERM)
		p.wait()
	}
	play("first")
	for range *benchRuns {
		play("cached")
		evictSnapshots(b, cache)
		play("prefetched")
		evictSnapshots(b, cache)
		for _, hint := range cached(cache, "snapshots/*/hint-*") {
			check(b, os.Remove(hint))
		}
		play("on-demand")
	}
	rows.report(b, [2]string{"prefetched", "on-demand"}, [2]string{"prefetched", "cached"})
}

func evictSnapshots(t testing.TB, cache string) {
	for _, path := range cached(cache, "snapshots/*/memory") {
		file, err := os.Open(path)
		check(t, err)
		check(t, errors.Join(file.Sync(), unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED), file.Close()))
	}
}
