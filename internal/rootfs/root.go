package rootfs

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"os"
	"path"

	"github.com/Microsoft/hcsshim/ext4/tar2ext4"

	"github.com/openenvvm/openenvvm/internal/sparse"
)

// Revision rises whenever the same layers would give a different disk.
const Revision = 1

// maxRootSize is the limit on a root disk. tar2ext4 stops at 16 GB unless told.
const maxRootSize = 1 << 40

// Contents is what convert needs to know of a root disk's files.
type Contents struct {
	// PythonLibs are the standard library folders of Python interpreters.
	PythonLibs []string
	// DotEnvs are the files named .env, which tend to hold secrets.
	DotEnvs []string
}

// WriteRoot stacks layers, lowest first, into a new read-only ext4 disk at
// file. The same layers always give the same bytes.
func WriteRoot(ctx context.Context, file string, layers []Layer) (_ Contents, err error) {
	t, err := scan(ctx, layers)
	if err != nil {
		return Contents{}, err
	}
	out, err := os.Create(file)
	if err != nil {
		return Contents{}, err
	}
	defer func() { err = errors.Join(err, out.Close()) }()

	reader, writer := io.Pipe()
	flattened := make(chan struct{})
	go func() {
		defer close(flattened)
		// Without a buffer, each header would cost a switch between goroutines.
		buffered := bufio.NewWriterSize(writer, 1<<20)
		err := flatten(ctx, t, layers, buffered)
		if err == nil {
			err = buffered.Flush()
		}
		writer.CloseWithError(err)
	}()
	err = tar2ext4.ConvertTarToExt4(reader, &sparse.File{File: out}, tar2ext4.MaximumDiskSize(maxRootSize))
	_ = reader.Close()
	<-flattened
	if err != nil {
		return Contents{}, err
	}
	if err := finishRoot(out); err != nil {
		return Contents{}, err
	}
	return survey(t), out.Sync()
}

// finishRoot gives the file its full size, and sets the unused bits at the end
// of each inode bitmap, as ext4 requires and tar2ext4 omits.
func finishRoot(disk *os.File) error {
	const blockSize, descriptorSize, inodeBitmapField = 4096, 32, 4
	super, err := tar2ext4.ReadExt4SuperBlockReadSeeker(io.NewSectionReader(disk, 0, blockSize))
	if err != nil {
		return err
	}
	if err := disk.Truncate(int64(super.BlocksCountLow) * blockSize); err != nil {
		return err
	}
	used := int64(super.InodesPerGroup / 8)
	padding := make([]byte, blockSize-used)
	for i := range padding {
		padding[i] = 0xff
	}
	for group := range int64(super.InodesCount / super.InodesPerGroup) {
		var block [4]byte
		if _, err := disk.ReadAt(block[:], blockSize+group*descriptorSize+inodeBitmapField); err != nil {
			return err
		}
		if _, err := disk.WriteAt(padding, int64(binary.LittleEndian.Uint32(block[:]))*blockSize+used); err != nil {
			return err
		}
	}
	return nil
}

func survey(t *tree) Contents {
	var found Contents
	_ = t.root.walk("/", func(name string, n *node) error {
		switch {
		case n.dir == nil && path.Base(name) == ".env":
			found.DotEnvs = append(found.DotEnvs, name)
		case n.dir != nil && n.dir.children["os.py"] != nil && n.dir.children["importlib"] != nil && n.dir.children["random.py"] != nil:
			found.PythonLibs = append(found.PythonLibs, name)
		}
		return nil
	})
	return found
}
