package rootfs

import (
	"archive/tar"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/openenvvm/openenvvm/internal/host/sparse"
)

// notExported are the names, with all below them, at which a disk and a build step differ whatever the image has.
var notExported = slices.Concat(containerFiles, []string{"/dev", "/proc", "/sys", "/lost+found"})

// Earlier is a disk that WriteExported made. The layout of such a disk depends only on its names and on how many
// blocks each file takes. So where an edit changes neither, a copy with a few blocks rewritten is the new image's disk.
type Earlier struct {
	file   *os.File
	inodes map[string]inode
}

// ReadEarlier reads a disk's names and inodes. The caller keeps the file open while it uses the result.
func ReadEarlier(disk *os.File) (*Earlier, error) {
	inodes, err := readInodes(disk)
	return &Earlier{disk, inodes}, err
}

// Unlisted returns the names that were not in the disk's [Listing], as those of compiled files are not.
// A listed time of change has nanoseconds, and an exported one has none.
func (e *Earlier) Unlisted() (names []string) {
	for name, n := range e.inodes {
		if n.time(changeField, changeExtraField).Nanosecond() == 0 {
			names = append(names, name)
		}
	}
	return names
}

// Stamps returns the input of convert's changes.py: each name and its stamp, with a NUL after both. A file whose
// stamp is the same has not changed, since nothing can choose a file's time of change. The stamp "-" is for a name to ignore.
func (e *Earlier) Stamps(leftOut map[string]bool, ignored []string) []byte {
	var stamps bytes.Buffer
	for _, name := range slices.Concat(notExported, ignored) {
		fmt.Fprintf(&stamps, "%s\x00-\x00", name)
	}
	for _, name := range slices.Sorted(maps.Keys(e.inodes)) {
		isExported := !slices.ContainsFunc(notExported, func(top string) bool { return strings.HasPrefix(name+"/", top+"/") })
		if name == "/" || leftOut[name] || !isExported {
			continue
		}
		stamp := ""
		if changed := e.inodes[name].time(changeField, changeExtraField); changed.Nanosecond() != 0 {
			stamp = fmt.Sprint(e.inodes[name].time(modifyField, modifyExtraField).UnixNano(), " ", changed.UnixNano())
		}
		fmt.Fprintf(&stamps, "%s\x00%s\x00", name, stamp)
	}
	return stamps.Bytes()
}

// Contents describes the disk, but for its programs.
func (e *Earlier) Contents() Contents {
	t := newTree()
	for _, name := range slices.Sorted(maps.Keys(e.inodes))[1:] {
		t.note(name, e.inodes[name].kind() == typeFolder)
	}
	return survey(t, nil)
}

// WritePatched makes a new disk at file, with the changes in a tar whose first member is their [Listing].
// It returns the names that it rewrote. An error may only mean that a change does not fit.
func (e *Earlier) WritePatched(file string, changes io.Reader) (patched map[string]bool, err error) {
	var listing Listing
	in := tar.NewReader(changes)
	if _, err := in.Next(); err != nil {
		return nil, err
	}
	if err := listing.Read(in); err != nil {
		return nil, err
	}
	out, err := os.Create(file)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, out.Close()) }()
	if err := copyDisk(out, e.file); err != nil {
		return nil, err
	}
	for patched = map[string]bool{}; ; {
		header, err := in.Next()
		if errors.Is(err, io.EOF) {
			return patched, nil
		} else if err != nil {
			return nil, err
		}
		name := cleanName(header.Name)
		if err := e.patch(out, exportedHeader(name, header, listing), in); err != nil {
			return nil, fmt.Errorf("%q: %w", name, err)
		}
		patched[name] = true
	}
}

func copyDisk(to, from *os.File) error {
	info, err := from.Stat()
	if err != nil {
		return err
	}
	_, err = io.Copy(&sparse.File{File: to}, io.NewSectionReader(from, 0, info.Size()))
	return cmp.Or(err, to.Truncate(info.Size()))
}

func (e *Earlier) patch(disk *os.File, h *tar.Header, content io.Reader) error {
	old, found := e.inodes[h.Name]
	switch {
	case !found:
		return errors.New("it is new")
	case !old.hasShapeOf(h):
		return errors.New("its type, mode or owner has changed")
	case old.hasAttributes() || len(h.PAXRecords) > 0:
		return errors.New("it has extended attributes")
	case old.kind() != typeFolder && old.u16(linksField) != 1:
		return errors.New("it has hard links")
	}
	n := inode{old.at, slices.Clone(old.bytes)}
	switch n.kind() {
	case typeSymlink:
		if target, err := n.read(e.file); err != nil || string(target) != h.Linkname {
			return errors.New("its target has changed")
		}
	case typeFile:
		if err := n.rewrite(disk, h.Size, content); err != nil {
			return err
		}
	}
	// The header has the birth time as its access time; see moveBirthTime.
	n.setTime(birthField, birthExtraField, h.AccessTime)
	n.setTime(accessField, accessExtraField, h.ModTime)
	n.setTime(modifyField, modifyExtraField, h.ModTime)
	n.setTime(changeField, changeExtraField, h.ChangeTime)
	_, err := disk.WriteAt(n.bytes, n.at)
	return err
}

// rewrite also clears the rest of the last block, so that nothing of the old content stays in the package.
func (n inode) rewrite(disk *os.File, size int64, content io.Reader) error {
	blocks := func(size int64) int64 { return (size + blockSize - 1) / blockSize }
	if blocks(size) != blocks(n.size()) {
		return errors.New("it takes another number of blocks")
	} else if size == 0 {
		return nil
	}
	at, err := n.start()
	if err != nil {
		return err
	}
	n.put32(sizeField, size)
	n.put32(sizeHighField, size>>32)
	padding := make([]byte, blocks(size)*blockSize-size)
	_, err = io.Copy(io.NewOffsetWriter(disk, at), io.MultiReader(content, bytes.NewReader(padding)))
	return err
}
