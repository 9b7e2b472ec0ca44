//go:build linux

package memory

import (
	"context"
	"encoding/binary"
	"os"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/openenvvm/openenvvm/internal/host/sparse"
)

// Parts are ranges of a memory file.
type Parts []extent

// ParseWorkingSet reads what WorkingSet returned. One that is damaged only wastes some reading.
func ParseWorkingSet(workingSet []byte) Parts {
	parts := make(Parts, len(workingSet)/binary.Size(extent{}))
	_, _ = binary.Decode(workingSet, binary.LittleEndian, []extent(parts)) // the length fits
	return parts
}

// Used returns the parts of a memory file that are not holes. It returns none for a
// file without holes, which does not show what its guest used.
func Used(file *os.File) (parts Parts) {
	err := sparse.EachExtent(file, func(start, end int64) error {
		parts = append(parts, extent{start, end - start})
		return nil
	})
	if info, statErr := file.Stat(); err != nil || statErr != nil || parts.Size() == info.Size() {
		return nil
	}
	return parts
}

// Size returns the parts' bytes.
func (p Parts) Size() (bytes int64) {
	for _, e := range p {
		bytes += e.Size
	}
	return bytes
}

// Prefetch returns once parts of a file are in the page cache, or it cannot read them, or ctx has ended.
func Prefetch(ctx context.Context, file *os.File, parts Parts) {
	// A batch is large enough to keep the disk busy, and small enough to finish soon if ctx ends.
	const batchSize = 256
	// Linux would otherwise read on into the holes.
	_ = unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_RANDOM)
	var buffer []byte
	for batch := range slices.Chunk(uncached(file, parts), batchSize) {
		if ctx.Err() != nil {
			return
		}
		for _, e := range batch {
			_ = unix.Fadvise(int(file.Fd()), e.Offset, e.Size, unix.FADV_WILLNEED) // only a hint; the read below does the work
		}
		for _, e := range batch {
			buffer = slices.Grow(buffer, int(e.Size))
			if _, err := file.ReadAt(buffer[:e.Size], e.Offset); err != nil {
				return
			}
		}
	}
}

// uncached cuts the parts into requests, and returns those that lack a page in the page cache.
func uncached(file *os.File, parts Parts) (missing Parts) {
	// Linux cuts a request down to the device's read-ahead, which is at least this.
	const request = 128 << 10
	info, err := file.Stat()
	if err != nil {
		return nil
	}
	mapped, err := unix.Mmap(int(file.Fd()), 0, int(info.Size()), unix.PROT_NONE, unix.MAP_SHARED)
	if err != nil {
		return nil
	}
	defer unix.Munmap(mapped) //nolint:errcheck // it was mapped just above
	page := int64(os.Getpagesize())
	cached := make([]byte, max(request/page, 1))
	for _, e := range parts {
		for at, end := max(e.Offset, 0)&^(page-1), min(e.Offset+e.Size, info.Size()); at < end; at += request {
			size := min(request, end-at)
			_, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&mapped[at])), uintptr(size), uintptr(unsafe.Pointer(&cached[0])))
			if errno != 0 || slices.ContainsFunc(cached[:(size+page-1)/page], func(state byte) bool { return state&1 == 0 }) {
				missing = append(missing, extent{at, size})
			}
		}
	}
	return missing
}

// IsOnTmpfs reports whether a path's file system keeps its files in memory.
func IsOnTmpfs(path string) bool {
	var disk unix.Statfs_t
	return unix.Statfs(path, &disk) == nil && disk.Type == unix.TMPFS_MAGIC
}
