package rootfs

import (
	"errors"
	"fmt"
	"os"

	"github.com/diskfs/go-diskfs/backend/file"
	"github.com/diskfs/go-diskfs/filesystem/ext4"

	"github.com/openenvvm/openenvvm/internal/host/sparse"
)

// Limits on the size of a scratch disk.
const (
	MinScratchSize = 16 << 20
	MaxScratchSize = 1 << 40
)

// WriteScratch makes an empty ext4 disk of size bytes at path, private to its
// owner. The disk takes next to no space until it is written to.
func WriteScratch(path string, size int64) (err error) {
	out, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, out.Close()) }()
	if err := out.Truncate(size); err != nil {
		return err
	}
	_, err = ext4.Create(file.New(&sparse.File{File: out}, false), size, 0, 512, &ext4.Params{
		SectorsPerBlock: 8,
		InodeRatio:      16 << 10,
		Features: []ext4.FeatureOpt{
			// The disk dies with its VM, so there is never a crash to recover from.
			ext4.WithFeatureHasJournal(false),
			ext4.WithFeatureReservedGDTBlocksForExpansion(false),
		},
	})
	if err != nil {
		return fmt.Errorf("formatting the scratch disk: %w", err)
	}
	return nil
}
