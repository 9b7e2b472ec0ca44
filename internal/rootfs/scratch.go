package rootfs

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"os"
	"slices"
)

// Limits on the size of a scratch disk.
const (
	MinScratchSize = 16 << 20
	MaxScratchSize = 1 << 40
)

// The fields here are those of the kernel's Documentation/filesystems/ext4.
const (
	blocksPerGroup = 8 * blockSize
	blocksPerInode = 4
	lostFoundInode = 11
)

// WriteScratch makes an empty ext4 disk of size bytes at path, private to its owner.
//
// Every clone copies what this writes, so it is a few blocks at any size, which no library's layout is. There
// is no journal and no backup, as the disk dies with its VM, and the guest sets up a group when it first uses it.
func WriteScratch(path string, size int64) (err error) {
	out, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, out.Close()) }()
	for block, data := range newScratch(int(size / blockSize)).contents() {
		if _, err := out.WriteAt(data, int64(block)*blockSize); err != nil {
			return err
		}
	}
	return out.Truncate(size)
}

// scratch is a disk's geometry. Each group has its two bitmaps and its inodes first. In the first group
// those follow the superblock and the descriptors, and are followed by a block for each of the two folders.
type scratch struct {
	blocks, groups, inodesPerGroup int
	uuid                           [16]byte
}

func newScratch(blocks int) scratch {
	const inodesPerBlock = blockSize / inodeSize
	s := scratch{blocks: blocks, groups: divideUp(blocks, blocksPerGroup)}
	s.inodesPerGroup = divideUp(blocks/blocksPerInode/s.groups, inodesPerBlock) * inodesPerBlock
	if last := s.groups - 1; s.sizeOf(last) <= s.usedIn(last) {
		return newScratch(last * blocksPerGroup) // it would have no room for data
	}
	rand.Read(s.uuid[:])
	return s
}

func divideUp(n, by int) int { return (n + by - 1) / by }

func (s scratch) sizeOf(group int) int { return min(s.blocks-group*blocksPerGroup, blocksPerGroup) }

func (s scratch) bitmapsOf(group int) int {
	if group == 0 {
		return 1 + divideUp(s.groups*descriptorSize, blockSize)
	}
	return group * blocksPerGroup
}

func (s scratch) usedIn(group int) int {
	own := 2 + s.inodesPerGroup*inodeSize/blockSize
	if group == 0 {
		return s.bitmapsOf(0) + own + 2
	}
	return own
}

// contents returns the bytes that start at each of some blocks. All else is zeros.
func (s scratch) contents() map[int][]byte {
	last, rootBlock := s.groups-1, s.usedIn(0)-2
	var descriptors []byte
	free := 0
	for group := range s.groups {
		descriptors = append(descriptors, s.descriptor(group)...)
		free += s.sizeOf(group) - s.usedIn(group)
	}
	inodes := make([]byte, blockSize)
	copy(inodes[(rootInode-1)*inodeSize:], folderInode(rootBlock, 3))
	copy(inodes[(lostFoundInode-1)*inodeSize:], folderInode(rootBlock+1, 2))
	contents := map[int][]byte{
		0:                  append(make([]byte, 1024), s.superblock(free)...),
		1:                  descriptors,
		s.bitmapsOf(0) + 1: bitmap(lostFoundInode, s.inodesPerGroup),
		s.bitmapsOf(0) + 2: inodes,
		rootBlock:          slices.Concat(folderEntry(".", rootInode, 12), folderEntry("..", rootInode, 12), folderEntry("lost+found", lostFoundInode, blockSize-24)),
		rootBlock + 1:      slices.Concat(folderEntry(".", lostFoundInode, 12), folderEntry("..", rootInode, blockSize-12)),
	}
	for _, group := range []int{0, last} {
		contents[s.bitmapsOf(group)] = bitmap(s.usedIn(group), s.sizeOf(group))
	}
	return contents
}

func (s scratch) superblock(freeBlocks int) []byte {
	const (
		extAttr, sparseSuper2                         = 0x8, 0x200
		fileType, extents                             = 0x2, 0x40
		sparseSuper, largeFile, hugeFile, uninitGroup = 0x1, 0x2, 0x8, 0x10
	)
	inodes := s.groups * s.inodesPerGroup
	return encode(struct {
		Inodes, Blocks, _, FreeBlocks, FreeInodes, _     uint32
		LogBlockKiB, LogClusterKiB                       uint32
		BlocksPerGroup, ClustersPerGroup, InodesPerGroup uint32
		_                                                [12]byte
		Magic, Clean, ContinueOnError                    uint16
		_                                                [14]byte
		Revision, _, FirstInode, InodeSize               uint32
		Compatible, Incompatible, ReadOnlyCompatible     uint32
		UUID                                             [16]byte
	}{
		Inodes: uint32(inodes), Blocks: uint32(s.blocks), FreeBlocks: uint32(freeBlocks), FreeInodes: uint32(inodes - lostFoundInode),
		LogBlockKiB: 2, LogClusterKiB: 2, BlocksPerGroup: blocksPerGroup, ClustersPerGroup: blocksPerGroup, InodesPerGroup: uint32(s.inodesPerGroup),
		Magic: 0xef53, Clean: 1, ContinueOnError: 1, Revision: 1, FirstInode: lostFoundInode, InodeSize: inodeSize,
		Compatible: extAttr | sparseSuper2, Incompatible: fileType | extents, ReadOnlyCompatible: sparseSuper | largeFile | hugeFile | uninitGroup,
		UUID: s.uuid,
	})
}

func (s scratch) descriptor(group int) []byte {
	const noInodeBitmap, noBlockBitmap, inodesZeroed = 1, 2, 4
	at := uint32(s.bitmapsOf(group))
	d := struct {
		BlockBitmap, InodeBitmap, InodeTable   uint32
		FreeBlocks, FreeInodes, Folders, Flags uint16
		_                                      [8]byte
		UnusedInodes                           uint16
	}{BlockBitmap: at, InodeBitmap: at + 1, InodeTable: at + 2, FreeBlocks: uint16(s.sizeOf(group) - s.usedIn(group)), FreeInodes: uint16(s.inodesPerGroup), Flags: inodesZeroed}
	switch group {
	case 0:
		d.FreeInodes, d.Folders = d.FreeInodes-lostFoundInode, 2
	case s.groups - 1:
		d.Flags |= noInodeBitmap
	default:
		d.Flags |= noInodeBitmap | noBlockBitmap
	}
	d.UnusedInodes = d.FreeInodes
	fields := encode(d)
	return binary.LittleEndian.AppendUint16(fields, crc16(slices.Concat(s.uuid[:], encode(uint32(group)), fields)))
}

func folderInode(block int, links uint16) []byte {
	return encode(struct {
		Mode, _  uint16
		Size     uint32
		_        [18]byte
		Links    uint16
		Sectors  uint32
		_        [8]byte
		OwnBlock uint32
	}{Mode: typeFolder | 0o755, Size: blockSize, Links: links, Sectors: blockSize / 512, OwnBlock: uint32(block)})
}

func folderEntry(name string, inode uint32, size uint16) []byte {
	const isFolder = 2
	entry := make([]byte, size)
	copy(entry, slices.Concat(encode(inode), encode(size), []byte{byte(len(name)), isFolder}, []byte(name)))
	return entry
}

// bitmap has the first bits set that are used, and those past the last that exists.
func bitmap(used, existing int) []byte {
	bits := make([]byte, blockSize)
	for bit := range 8 * blockSize {
		if bit < used || bit >= existing {
			bits[bit/8] |= 1 << (bit % 8)
		}
	}
	return bits
}

func encode(fields any) []byte {
	encoded, _ := binary.Append(nil, binary.LittleEndian, fields) // they are all of fixed size
	return encoded
}

// crc16 is CRC-16/MODBUS, which the standard library lacks.
func crc16(data []byte) uint16 {
	sum := uint16(0xffff)
	for _, b := range data {
		sum ^= uint16(b)
		for range 8 {
			sum = sum>>1 ^ sum&1*0xa001
		}
	}
	return sum
}
