//go:build linux

package rootfs

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
)

func scratchDisk(t testing.TB, size int64) string {
	disk := filepath.Join(t.TempDir(), "scratch.ext4")
	must(t, WriteScratch(disk, size))
	return disk
}

// mountedScratch mounts a disk as a guest does.
func mountedScratch(t *testing.T, disk string) string {
	return mounted(t, "-o", "loop,noinit_itable,nobarrier", disk)
}

func wantSoundAndSmall(t testing.TB, disk string, size int64) {
	wantSound(t, disk)
	var stat unix.Stat_t
	if err := unix.Stat(disk, &stat); err != nil || stat.Size != size || stat.Blocks*512 > 48<<10+size>>22 {
		t.Errorf("the disk has %d bytes and takes %d: %v", stat.Size, stat.Blocks*512, err)
	}
}

func TestScratchDisksAreSoundAndTakeNoSpace(t *testing.T) {
	for _, size := range []int64{
		MinScratchSize, 17<<20 + 1, groupSize, groupSize + 1, groupSize + minGroupSize - 1, groupSize + minGroupSize, 1000 << 20, 8 << 30,
		// Its descriptors take two blocks, and its short last group has room for a backup of them.
		243*groupSize + minGroupSize + 1,
	} {
		t.Run(fmt.Sprint(size), func(t *testing.T) { wantSoundAndSmall(t, scratchDisk(t, size), size) })
	}
}

// BenchmarkWriteScratch also checks the largest disk, which takes too long for a test.
func BenchmarkWriteScratch(b *testing.B) {
	for _, size := range []int64{8 << 30, MaxScratchSize} {
		b.Run(fmt.Sprint(size>>30, "GiB"), func(b *testing.B) {
			var disk string
			for b.Loop() {
				disk = scratchDisk(b, size)
			}
			wantSoundAndSmall(b, disk, size)
		})
	}
}

func TestAFullScratchDiskIsSoundAndItsFoldersAreIndexed(t *testing.T) {
	const indexed = 0x1000 // FS_INDEX_FL
	for _, size := range []int64{MinScratchSize, groupSize + minGroupSize, 1000<<20 + 1} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			disk := scratchDisk(t, size)
			dir := mountedScratch(t, disk)
			for i := range 1000 {
				must(t, os.WriteFile(fmt.Sprint(dir, "/file", i), nil, 0o600))
			}
			folder, err := os.Open(dir)
			must(t, err)
			if flags, err := unix.IoctlGetUint32(int(folder.Fd()), unix.FS_IOC_GETFLAGS); err != nil || flags&indexed == 0 {
				t.Errorf("a folder of 1,000 files has the flags %#x: %v", flags, err)
			}
			must(t, folder.Close())

			// This takes blocks from every group, so that Linux sets each up.
			filler, err := os.Create(dir + "/filler")
			must(t, err)
			if err := unix.Fallocate(int(filler.Fd()), 0, 0, size/100*88); err != nil {
				t.Errorf("the disk has too little room: %v", err)
			}
			must(t, filler.Close())
			must(t, unix.Unmount(dir, 0))
			wantSound(t, disk)
		})
	}
}

func TestAScratchFolderHoldsMoreThan65000Folders(t *testing.T) {
	disk := scratchDisk(t, 512<<20)
	dir := mountedScratch(t, disk)
	for i := range 65_100 {
		must(t, os.Mkdir(fmt.Sprint(dir, "/", i), 0o700))
	}
	must(t, unix.Unmount(dir, 0))
	wantSound(t, disk)
}
