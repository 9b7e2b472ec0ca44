//go:build linux

package test

import (
	"fmt"
	"net/http"
	"os"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"time"
)

var gunicorn = newFixture("gunicorn", folder("testdata/gunicorn"), "--memory", "256")

func TestAStandbyKeepsItsWorker(t *testing.T) {
	t.Parallel()
	needFirecracker(t)
	const defaultTimeout = 30 * time.Second
	type worker struct {
		PID int
		Gap float64
	}
	p := startPool(t, gunicorn)
	first := p.create()
	fresh := get[worker](t, first.URL+"/worker")
	p.delete(first.ID)
	p.settle(1)
	time.Sleep(2*defaultTimeout + time.Second)

	s := p.create()
	get[worker](t, s.URL+"/worker")
	time.Sleep(3 * time.Second) // gunicorn looks at its workers once a second
	if waited := get[worker](t, s.URL+"/worker"); waited.PID != fresh.PID || waited.Gap > 2*defaultTimeout.Seconds() || strings.Contains(p.output(), "WORKER TIMEOUT") {
		t.Errorf("the worker was %+v, and after the wait is %+v", fresh, waited)
	}
}

func TestAForkWritesNoMemoryThroughFirecracker(t *testing.T) {
	t.Parallel()
	needFirecracker(t)
	p := startPool(t, probe, "-n", "0")
	parent := p.create()
	call[any](t, http.MethodPut, parent.URL+"/file?path=/dev/shm/big", strings.Repeat("x", 8<<20))
	written := func() int {
		bytes, err := strconv.Atoi(regexp.MustCompile(`wchar: (\d+)`).FindStringSubmatch(read(t, fmt.Sprintf("/proc/%d/io", parent.PID)))[1])
		check(t, err)
		return bytes
	}
	before := written()
	child := p.fork(parent.ID, "")[0]
	if during := written() - before; during > 2<<20 {
		t.Errorf("Firecracker wrote %d bytes while the parent was paused", during)
	}
	if got := len(get[string](t, child.URL+"/file?path=/dev/shm/big")); got != 8<<20 {
		t.Errorf("the child has %d bytes of the file", got)
	}
}

func TestEachForkHasAGenerationIDOfItsOwn(t *testing.T) {
	t.Parallel()
	needFirecracker(t)
	p := startPool(t, probe, "-n", "0")
	parent := p.create()
	// Firecracker puts the id at the end of the memory that it keeps for itself.
	end := map[string]int64{"amd64": 0xe0000, "arm64": 2 << 20}[runtime.GOARCH]
	ids := map[[16]byte]bool{}
	for _, s := range append(p.fork(parent.ID, `{"count":2}`), parent) {
		mapping := regexp.MustCompile(`(?m)^(\w+)-\w+ rw-p 0+ .*/memory$`).FindStringSubmatch(read(t, fmt.Sprintf("/proc/%d/maps", s.PID)))
		start, err := strconv.ParseInt(mapping[1], 16, 64)
		check(t, err)
		memory, err := os.Open(fmt.Sprintf("/proc/%d/mem", s.PID))
		check(t, err)
		var id [16]byte
		_, err = memory.ReadAt(id[:], start+end-int64(len(id)))
		_ = memory.Close()
		check(t, err)
		ids[id] = true
	}
	if len(ids) != 3 {
		t.Errorf("a parent and two children have the ids %v", ids)
	}
}
