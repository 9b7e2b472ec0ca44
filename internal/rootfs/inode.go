package rootfs

import (
	"archive/tar"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"time"

	"github.com/Microsoft/hcsshim/ext4/tar2ext4"
)

// More of the layout that tar2ext4 writes; see repair.go.
const (
	rootInode                         = 2
	modeField, linksField             = 0x00, 0x1a
	uidField, uidHighField            = 0x02, 0x78
	gidField, gidHighField            = 0x18, 0x7a
	sizeField, sizeHighField          = 0x04, 0x6c
	changeField, changeExtraField     = 0x0c, 0x84
	dataField, dataSize               = 0x28, 60
	extraSizeField, smallInodeSize    = 0x80, 128
	extentMagic, extentSize           = 0xf30a, 12
	directoryEntrySize                = 8
	typeMask                          = 0xf000
	typeFolder, typeFile, typeSymlink = 0x4000, 0x8000, 0xa000
)

// Reading a disk holds all its inodes and names in memory, so these bound what a damaged one can take.
const maxReadInodes, maxFolderSize, maxNameSize = 1 << 20, 64 << 20, 4096

var errNotOurs = errors.New("the disk is not laid out as convert writes one")

// inode is a copy of one, and its place on the disk.
type inode struct {
	at    int64
	bytes []byte
}

func (n inode) u16(field int) int   { return int(binary.LittleEndian.Uint16(n.bytes[field:])) }
func (n inode) u32(field int) int64 { return int64(binary.LittleEndian.Uint32(n.bytes[field:])) }
func (n inode) kind() int           { return n.u16(modeField) & typeMask }
func (n inode) size() int64         { return n.u32(sizeField) | n.u32(sizeHighField)<<32 }

func (n inode) put32(field int, value int64) {
	binary.LittleEndian.PutUint32(n.bytes[field:], uint32(value))
}

// time reads the seconds as signed, with two more bits below the nanoseconds.
func (n inode) time(field, extraField int) time.Time {
	extra := n.u32(extraField)
	return time.Unix(int64(int32(n.u32(field)))+extra&3<<32, extra>>2)
}

// setTime takes a time from [ext4Time], and stores it as tar2ext4 does.
func (n inode) setTime(field, extraField int, t time.Time) {
	n.put32(field, t.Unix())
	n.put32(extraField, t.Unix()>>32&3|int64(t.Nanosecond())<<2)
}

func (n inode) hasAttributes() bool {
	inside := smallInodeSize + n.u16(extraSizeField)
	return n.u32(xattrBlockField) != 0 || inside+4 <= inodeSize && n.u32(inside) != 0
}

// hasShapeOf reports the same type, mode and owner.
func (n inode) hasShapeOf(h *tar.Header) bool {
	kinds := map[byte]int{tar.TypeDir: typeFolder, tar.TypeReg: typeFile, tar.TypeSymlink: typeSymlink}
	kind, known := kinds[h.Typeflag]
	return known && n.u16(modeField) == kind|int(h.Mode) &&
		n.u16(uidField)|n.u16(uidHighField)<<16 == h.Uid && n.u16(gidField)|n.u16(gidHighField)<<16 == h.Gid
}

// start returns where the content begins. tar2ext4 stores it in one piece, whose extents fit the inode up to 512 MiB.
func (n inode) start() (int64, error) {
	const depthField, firstBlockField = dataField + 6, dataField + extentSize + 8
	if n.u16(dataField) != extentMagic || n.u16(depthField) != 0 {
		return 0, errNotOurs
	}
	return n.u32(firstBlockField) * blockSize, nil
}

// read returns the content of a folder or a link.
func (n inode) read(disk io.ReaderAt) ([]byte, error) {
	size := n.size()
	if size < 0 || size > maxFolderSize {
		return nil, errNotOurs
	} else if n.kind() == typeSymlink && size < dataSize {
		return n.bytes[dataField:][:size], nil
	}
	at, err := n.start()
	if err != nil {
		return nil, err
	}
	content := make([]byte, size)
	_, err = disk.ReadAt(content, at)
	return content, err
}

// readInodes returns the inodes of a disk that WriteTar made, by each of their names.
func readInodes(disk *os.File) (map[string]inode, error) {
	numbered, err := readInodeTables(disk)
	if err != nil {
		return nil, err
	}
	named, seen := map[string]inode{"/": numbered[rootInode]}, map[int64]bool{}
	for folders := []string{"/"}; len(folders) > 0; folders = folders[1:] {
		folder := named[folders[0]]
		entries, err := folder.read(disk)
		if err != nil || seen[folder.at] {
			return nil, errors.Join(errNotOurs, err)
		}
		seen[folder.at] = true
		for len(entries) >= directoryEntrySize {
			number, length, nameLength := int(binary.LittleEndian.Uint32(entries)), int(binary.LittleEndian.Uint16(entries[4:])), int(entries[6])
			if length < directoryEntrySize+nameLength || length > len(entries) || number >= len(numbered) {
				return nil, errNotOurs
			}
			base := string(entries[directoryEntrySize:][:nameLength])
			entries = entries[length:]
			if number == 0 || base == "." || base == ".." {
				continue
			}
			name := path.Join(folders[0], base)
			if len(name) > maxNameSize || len(named) > maxReadInodes {
				return nil, errNotOurs
			}
			named[name] = numbered[number]
			if numbered[number].kind() == typeFolder {
				folders = append(folders, name)
			}
		}
	}
	return named, nil
}

// readInodeTables returns the inodes by their numbers, which start at 1.
func readInodeTables(disk *os.File) ([]inode, error) {
	super, err := tar2ext4.ReadExt4SuperBlockReadSeeker(io.NewSectionReader(disk, 0, blockSize))
	if err != nil {
		return nil, err
	}
	if super.InodesCount > maxReadInodes {
		return nil, fmt.Errorf("the disk has more than %d inodes", maxReadInodes)
	} else if super.InodesPerGroup < rootInode || super.InodesPerGroup > super.InodesCount || super.InodeSize != inodeSize {
		return nil, errNotOurs
	}
	numbered, descriptor := []inode{{}}, make([]byte, descriptorSize)
	for group := range int64(super.InodesCount / super.InodesPerGroup) {
		if _, err := disk.ReadAt(descriptor, blockSize+group*descriptorSize); err != nil {
			return nil, err
		}
		at, table := int64(binary.LittleEndian.Uint32(descriptor[inodeTableField:]))*blockSize, make([]byte, super.InodesPerGroup*inodeSize)
		if _, err := disk.ReadAt(table, at); err != nil {
			return nil, err
		}
		for offset := 0; offset < len(table); offset += inodeSize {
			numbered = append(numbered, inode{at + int64(offset), table[offset:][:inodeSize]})
		}
	}
	return numbered, nil
}
