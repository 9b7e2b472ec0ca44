//go:build linux

package memory

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
)

// mapping is a part of a file in a process's address space.
type mapping struct{ address, size, offset int64 }

// extent comes before each run of pages in a stream of changes. Its offset is in the mapped file.
type extent struct{ Offset, Size int64 }

// maxExtent bounds the buffer that pages go through.
const maxExtent = 1 << 20

// SaveChanges writes the pages in which a process's private mapping of the
// file called name differs from that file. The process must not write them meanwhile.
func SaveChanges(to io.Writer, pid int, name string) error {
	mappings, memory, err := openMemory(pid, name, os.O_RDONLY)
	if err != nil {
		return err
	}
	defer memory.Close()
	pagemap, err := os.Open(fmt.Sprintf("/proc/%d/pagemap", pid))
	if err != nil {
		return err
	}
	defer pagemap.Close()

	out, buffer := bufio.NewWriterSize(to, maxExtent), make([]byte, maxExtent)
	for _, m := range mappings {
		err := eachChange(pagemap, m, func(start, size int64) error {
			if _, err := memory.ReadAt(buffer[:size], m.address+start); err != nil {
				return err
			}
			_ = binary.Write(out, binary.LittleEndian, extent{m.offset + start, size}) // the next write repeats its error
			_, err := out.Write(buffer[:size])
			return err
		})
		if err != nil {
			return err
		}
	}
	return out.Flush()
}

// eachChange follows the kernel's Documentation/admin-guide/mm/pagemap.rst: a
// page that was written is present or swapped, and is no longer the file's.
func eachChange(pagemap io.ReaderAt, m mapping, visit func(start, size int64) error) error {
	const present, swapped, ofFile, entrySize = 1 << 63, 1 << 62, 1 << 61, 8
	page := int64(os.Getpagesize())
	entries := bufio.NewReaderSize(io.NewSectionReader(pagemap, m.address/page*entrySize, m.size/page*entrySize), 256<<10)
	var entry [entrySize]byte
	var run int64
	for end := int64(0); end < m.size; {
		if _, err := io.ReadFull(entries, entry[:]); err != nil {
			return err
		}
		flags := binary.NativeEndian.Uint64(entry[:])
		changed := flags&(present|swapped) != 0 && flags&ofFile == 0
		start := end - run
		if end += page; changed {
			run += page
		}
		if run > 0 && (!changed || run == maxExtent || end == m.size) {
			if err := visit(start, run); err != nil {
				return err
			}
			run = 0
		}
	}
	return nil
}

// ApplyChanges writes what SaveChanges saved into another process that maps the same file.
func ApplyChanges(from io.Reader, pid int, name string) error {
	mappings, memory, err := openMemory(pid, name, os.O_WRONLY)
	if err != nil {
		return err
	}
	defer memory.Close()
	in, buffer := bufio.NewReaderSize(from, maxExtent), make([]byte, maxExtent)
	for {
		var e extent
		if err := binary.Read(in, binary.LittleEndian, &e); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if e.Size <= 0 || e.Size > maxExtent {
			return errors.New("the saved pages are damaged")
		}
		if _, err := io.ReadFull(in, buffer[:e.Size]); err != nil {
			return err
		}
		var written int64
		for _, m := range mappings {
			if start, end := max(e.Offset, m.offset), min(e.Offset+e.Size, m.offset+m.size); start < end {
				if _, err := memory.WriteAt(buffer[start-e.Offset:end-e.Offset], m.address+start-m.offset); err != nil {
					return err
				}
				written += end - start
			}
		}
		if written != e.Size {
			return errors.New("the saved pages do not fit the guest's memory")
		}
	}
}

func openMemory(pid int, name string, flags int) (mappings []mapping, _ *os.File, _ error) {
	table, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", pid))
	if err != nil {
		return nil, nil, err
	}
	for line := range strings.Lines(string(table)) {
		var m mapping
		var end int64
		var access string
		if strings.HasSuffix(line, "/"+name+"\n") {
			if _, err := fmt.Sscanf(line, "%x-%x %s %x", &m.address, &end, &access, &m.offset); err == nil && access == "rw-p" {
				m.size = end - m.address
				mappings = append(mappings, m)
			}
		}
	}
	if len(mappings) == 0 {
		return nil, nil, fmt.Errorf("process %d has no private mapping of the guest's memory", pid)
	}
	memory, err := os.OpenFile(fmt.Sprintf("/proc/%d/mem", pid), flags, 0)
	return mappings, memory, err
}
