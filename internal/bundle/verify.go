package bundle

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/openenvvm/openenvvm/internal/store/digest"
)

// largeFiles are the files that metadata.json gives digests for.
var largeFiles = []string{RootfsFile, KernelFile, ModulesFile, LayerFile(0), LayerFile(1), LayerFile(2), LayerFile(MaxLayers - 1)}

// OpenVerified opens the large files and checks them against their digests.
// Snapshots are found by those digests, so an unchecked package could claim
// another's. A file is hashed once, and then trusted until it changes. The
// caller closes the files.
func (b *Bundle) OpenVerified(ctx context.Context) (_ map[string]*os.File, err error) {
	files := map[string]*os.File{}
	defer func() {
		if err != nil {
			closeAll(files)
		}
	}()
	for name, want := range b.Metadata.Files {
		file, err := b.OpenFile(name)
		if err != nil {
			return nil, err
		}
		files[name] = file
		got, err := describe(ctx, file)
		if err != nil {
			return nil, err
		}
		if b.Legacy {
			b.Metadata.Files[name] = got // it states no digests
		} else if got != want {
			return nil, fmt.Errorf("%s is damaged: its SHA-256 is not the one in %s; %s", b.Path(name), MetadataFile, remedy)
		}
	}
	return files, nil
}

// OpenFile opens one of the package's files, unless it has been made a link since the package was opened.
func (b *Bundle) OpenFile(name string) (*os.File, error) {
	plain, err := b.stat(name)
	if err != nil {
		return nil, err
	}
	file, err := os.Open(b.Path(name))
	if err != nil {
		return nil, err
	}
	if opened, err := file.Stat(); err != nil || !os.SameFile(plain, opened) {
		return nil, errors.Join(fmt.Errorf("%s changed while it was being opened; try again", b.Path(name)), file.Close())
	}
	return file, nil
}

// Verify is OpenVerified for a caller that has no use for the files.
func (b *Bundle) Verify(ctx context.Context) error {
	files, err := b.OpenVerified(ctx)
	closeAll(files)
	return err
}

func closeAll(files map[string]*os.File) {
	for _, file := range files {
		_ = file.Close()
	}
}

// describe hashes file, unless the cache remembers it.
func describe(ctx context.Context, file *os.File) (File, error) {
	sum, size, err := digest.Of(ctx, file)
	return File{Size: size, SHA256: sum}, err
}
