//go:build linux

package memory

import (
	"bufio"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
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
	entries := make([]byte, 0, 256<<10)
	var unread []byte
	var run int64
	for end := int64(0); end < m.size; unread = unread[entrySize:] {
		if len(unread) == 0 {
			unread = entries[:min(int64(cap(entries)), (m.size-end)/page*entrySize)]
			if _, err := pagemap.ReadAt(unread, (m.address+end)/page*entrySize); err != nil {
				return err
			}
		}
		flags := binary.NativeEndian.Uint64(unread)
		changed := flags&(present|swapped) != 0 && flags&ofFile == 0
		start := end - run
		end += page
		if changed {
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

// ApplyChanges writes what SaveChanges saved into another process that maps the file at path. What that
// process has written there itself is kept: a VMM gives each guest that it loads a new generation id.
func ApplyChanges(from io.Reader, pid int, path string) error {
	mappings, memory, err := openMemory(pid, filepath.Base(path), os.O_RDWR)
	if err != nil {
		return err
	}
	defer memory.Close()
	own, err := ownWords(pid, path, mappings, memory)
	if err != nil {
		return err
	}
	if err := applyExtents(from, mappings, memory); err != nil {
		return err
	}
	for address, word := range own {
		if _, err := memory.WriteAt(word[:], address); err != nil {
			return err
		}
	}
	return nil
}

// word is as large as a counter, so that no counter is put together from two guests' bytes.
type word [8]byte

// ownWords returns, by address, the words in which a process's mappings differ from the file at path.
func ownWords(pid int, path string, mappings []mapping, memory *os.File) (map[int64]word, error) {
	pagemap, err := os.Open(fmt.Sprintf("/proc/%d/pagemap", pid))
	if err != nil {
		return nil, err
	}
	defer pagemap.Close()
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NOFOLLOW|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	words := map[int64]word{}
	for _, m := range mappings {
		err = cmp.Or(err, eachChange(pagemap, m, func(start, size int64) error {
			now, before := make([]byte, size), make([]byte, size)
			_, memoryErr := memory.ReadAt(now, m.address+start)
			_, fileErr := file.ReadAt(before, m.offset+start)
			for at := int64(0); at < size; at += int64(len(word{})) {
				if word(now[at:]) != word(before[at:]) {
					words[m.address+start+at] = word(now[at:])
				}
			}
			return cmp.Or(memoryErr, fileErr)
		}))
	}
	return words, err
}

func applyExtents(from io.Reader, mappings []mapping, memory *os.File) error {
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
