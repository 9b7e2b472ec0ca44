package bundle

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"path/filepath"
	"sync"

	"github.com/openenvvm/openenvvm/internal/store/cache"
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
		got, err := digest(ctx, file)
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

// hashing has a layer that many packages share hashed once, when they are all opened together.
var hashing [64]sync.Mutex

// digest hashes file, unless the cache remembers it.
func digest(ctx context.Context, file *os.File) (File, error) {
	info, err := file.Stat()
	if err != nil {
		return File{}, err
	}
	dir, err := cache.Dir("digests")
	if err != nil {
		return File{}, err
	}
	memo := filepath.Join(dir, cache.Key(cache.Identity(info)))
	lock := &hashing[crc32.ChecksumIEEE([]byte(memo))%uint32(len(hashing))]
	lock.Lock()
	defer lock.Unlock()
	if sum, _ := os.ReadFile(memo); len(sum) == 2*sha256.Size {
		return File{Size: info.Size(), SHA256: string(sum)}, nil
	}

	hash := sha256.New()
	buffer := make([]byte, 1<<20)
	for at := int64(0); at < info.Size(); at += int64(len(buffer)) {
		if ctx.Err() != nil {
			return File{}, context.Cause(ctx)
		}
		n, err := file.ReadAt(buffer, at)
		if err != nil && !errors.Is(err, io.EOF) {
			return File{}, err
		}
		hash.Write(buffer[:n])
	}
	sum := hex.EncodeToString(hash.Sum(nil))
	_ = os.WriteFile(memo, []byte(sum), 0o600) // without it the file is only hashed again
	return File{Size: info.Size(), SHA256: sum}, nil
}
