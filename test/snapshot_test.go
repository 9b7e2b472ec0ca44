//go:build linux

package test

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/openenvvm/openenvvm/internal/host/sparse"
)

// fileMappings returns the bytes that a VMM still maps of its memory file, and in how many pieces.
func fileMappings(t *testing.T, pid int) (bytes int64, pieces int) {
	for line := range strings.Lines(read(t, fmt.Sprintf("/proc/%d/maps", pid))) {
		var start, end int64
		if _, err := fmt.Sscanf(line, "%x-%x", &start, &end); err == nil && strings.HasSuffix(line, "/memory\n") {
			bytes, pieces = bytes+end-start, pieces+1
		}
	}
	return bytes, pieces
}

// inPageCache returns the bytes of a file's data that the page cache lacks, and those of its holes that it has.
func inPageCache(t *testing.T, path string) (missingData, cachedHoles int64) {
	file, err := os.Open(path)
	check(t, err)
	defer file.Close()
	info, err := file.Stat()
	check(t, err)
	mapped, err := unix.Mmap(int(file.Fd()), 0, int(info.Size()), unix.PROT_NONE, unix.MAP_SHARED)
	check(t, err)
	defer func() { check(t, unix.Munmap(mapped)) }()
	page := int64(os.Getpagesize())
	states := make([]byte, info.Size()/page)
	if _, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&mapped[0])), uintptr(len(mapped)), uintptr(unsafe.Pointer(&states[0]))); errno != 0 {
		t.Fatal(errno)
	}
	check(t, sparse.EachExtent(file, func(start, end int64) error {
		for i := start / page; i < end/page; i++ {
			missingData += page * int64(^states[i]&1)
			states[i] = 0
		}
		return nil
	}))
	for _, state := range states {
		cachedHoles += page * int64(state&1)
	}
	return missingData, cachedHoles
}

// The checks share one snapshot, since it takes an emulated host minutes.
func TestTheBlankSnapshotOfALargeGuest(t *testing.T) {
	t.Parallel()
	needFirecracker(t)
	const size = 4 << 30
	pkg, o := probe.path(t), newOperator(t)
	start := func() (poolProcess, session) {
		p := serving(vmCommand(t, "pool", pkg, "-n", "0", "--no-server", "--memory", fmt.Sprint(size>>20)).withOwnCache(o.cache))
		return p, p.create()
	}
	stop := func(p poolProcess) {
		p.signal(syscall.SIGTERM)
		p.signal(syscall.SIGINT)
		p.wait()
	}

	p, s := start()
	memory := cached(o.cache, "snapshots/*/memory")[0]
	var stat unix.Stat_t
	check(t, unix.Stat(memory, &stat))
	t.Logf("the memory takes %d MiB on disk", stat.Blocks>>11)
	if stat.Size != size || stat.Blocks*512 > size/10 {
		t.Errorf("a memory file of %d MiB takes %d MiB on disk", stat.Size>>20, stat.Blocks>>11)
	}
	for _, entry := range saysJSON[[]struct{ Bytes int64 }](o, "cache", "ls") {
		if entry.Bytes > size/10 {
			t.Errorf("the cache counts %d MiB for an entry", entry.Bytes>>20)
		}
	}
	if statusField(t, s.PID, "THP_enabled") != "0" {
		t.Error("a clone may get huge pages")
	}

	// A guest that still had memory to report would make two passes in this time, each of at least 256 MiB.
	time.Sleep(5 * time.Second)
	mapped, pieces := fileMappings(t, s.PID)
	t.Logf("the clone has reported %d MiB, and maps the file in %d pieces", (size-mapped)>>20, pieces)
	if size-mapped > 200<<20 {
		t.Errorf("the clone has reported %d MiB that were free in the snapshot", (size-mapped)>>20)
	}
	stop(p)

	p, s = start()
	warm := statusField(t, s.PID, "RssAnon")
	stop(p)
	evictSnapshots(t, o.cache)
	_, s = start()
	t.Logf("a clone's own memory is %s after a warm start, and %s after a cold one", warm, statusField(t, s.PID, "RssAnon"))
	// KVM makes a private copy of each page for which it has to wait.
	if missing, holes := inPageCache(t, memory); missing > 0 || holes > size/10 {
		t.Errorf("after a cold start the page cache lacks %d MiB of the guest's memory, and has %d MiB that it never used", missing>>20, holes>>20)
	}
}
