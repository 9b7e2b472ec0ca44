package rootfs

import (
	"bufio"
	"context"
	"crypto/sha256"
	"errors"
	"io"
	"os"
	"path"
	"strings"

	"github.com/Microsoft/hcsshim/ext4/tar2ext4"

	"github.com/openenvvm/openenvvm/internal/host/sparse"
)

// Revision rises whenever the same layers would give a different disk.
const Revision = 3

// maxRootSize is the limit on a root disk. tar2ext4 stops at 16 GB unless told.
const maxRootSize = 1 << 40

// Contents is what convert needs to know of a root disk's files.
type Contents struct {
	// PythonLibs are the standard library folders of Python interpreters.
	PythonLibs []string
	// DotEnvs are the files named .env, which tend to hold secrets.
	DotEnvs []string
	// AttributeTool is a program that sets ACLs or extended attributes, if there is one.
	AttributeTool string
	// Programs counts the executable ELF files by the CPU that runs them, as GOARCH spells it.
	Programs map[string]int
}

// WriteRoot stacks layers, lowest first, into a new read-only ext4 disk at
// file. The same layers always give the same bytes.
func WriteRoot(ctx context.Context, file string, layers []Layer) (Contents, error) {
	return writeLayers(ctx, file, layers, 0)
}

// WriteLayers makes a disk of the layers from first up, for an overlay to stack on disks of those below.
// The contents are those of the whole stack, but only this disk's programs are counted.
func WriteLayers(ctx context.Context, file string, layers []Layer, first int) (Contents, error) {
	contents, err := writeLayers(ctx, file, layers, first)
	if err != nil {
		return contents, err
	}
	// An overlay gives its files one device only if it can tell its disks apart.
	id := sha256.New()
	for _, layer := range layers {
		id.Write([]byte(layer.Digest))
	}
	disk, err := os.OpenFile(file, os.O_WRONLY, 0)
	if err != nil {
		return contents, err
	}
	_, err = disk.WriteAt(id.Sum(nil)[:uuidSize], uuidField)
	return contents, errors.Join(err, disk.Close())
}

func writeLayers(ctx context.Context, file string, layers []Layer, first int) (Contents, error) {
	below, err := scan(ctx, layers[:first])
	if err != nil {
		return Contents{}, err
	}
	t, err := scan(ctx, layers)
	if err != nil {
		return Contents{}, err
	}
	found := programs{}
	err = WriteTar(file, func(to io.Writer) error { return flatten(ctx, t, below, int32(first), layers, found, to) })
	return survey(t, found), err
}

// Survey returns the contents of a stack of layers, but for its programs.
func Survey(ctx context.Context, layers []Layer) (Contents, error) {
	t, err := scan(ctx, layers)
	if err != nil {
		return Contents{}, err
	}
	return survey(t, nil), nil
}

// WriteTar makes a new read-only ext4 disk at file, of the tar that write gives.
// Its headers must come from [Header], folders before what they hold.
func WriteTar(file string, write func(to io.Writer) error) (err error) {
	out, err := os.Create(file)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, out.Close()) }()

	reader, writer := io.Pipe()
	written := make(chan error, 1)
	go func() {
		// Without a buffer, each header would cost a switch between goroutines.
		buffered := bufio.NewWriterSize(writer, 1<<20)
		err := write(buffered)
		if err == nil {
			err = buffered.Flush()
		}
		writer.CloseWithError(err)
		written <- err
	}()
	err = tar2ext4.ConvertTarToExt4(bufio.NewReaderSize(reader, 1<<20), &sparse.File{File: out}, tar2ext4.MaximumDiskSize(maxRootSize))
	_ = reader.Close()
	if cause := <-written; cause != nil && !errors.Is(cause, io.ErrClosedPipe) {
		return cause
	}
	if err != nil {
		return err
	}
	return repair(out)
}

func survey(t *tree, counted programs) Contents {
	found := Contents{Programs: counted}
	_ = t.root.walk("/", func(name string, n *node) error {
		switch {
		case n.dir == nil && path.Base(name) == ".env":
			found.DotEnvs = append(found.DotEnvs, name)
		case strings.HasSuffix(name, "bin/setfacl"), strings.HasSuffix(name, "bin/setfattr"):
			found.AttributeTool = name
		case n.dir != nil && n.dir.children["os.py"] != nil && n.dir.children["importlib"] != nil && n.dir.children["random.py"] != nil:
			found.PythonLibs = append(found.PythonLibs, name)
		}
		return nil
	})
	return found
}
