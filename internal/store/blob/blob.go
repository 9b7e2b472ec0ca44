// Package blob keeps downloads in the cache by their digests, so that each is
// fetched once and one that broke off can be resumed. It works on every system.
package blob

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"time"

	"github.com/gofrs/flock"

	"github.com/openenvvm/openenvvm/internal/store/cache"
	"github.com/openenvvm/openenvvm/internal/store/flush"
	"github.com/openenvvm/openenvvm/internal/store/hold"
)

// Each blob has a folder with these files.
const (
	wholeFile   = "whole"
	partialFile = "partial"
	labelFile   = "label"
	lockFile    = "lock"
)

const cachePart = "blobs"

// Blob is a whole download. It is not evicted while it is open.
type Blob struct {
	*os.File
	held *hold.Hold
}

// Open returns the blob with a SHA-256 digest, in hex. If it is missing, fetch
// must complete the file at its path and check it. The caller closes the blob.
func Open(ctx context.Context, digest, label string, fetch func(path string) error) (*Blob, error) {
	if !regexp.MustCompile(`^[0-9a-f]{64}$`).MatchString(digest) {
		return nil, fmt.Errorf("%.80q is no SHA-256 digest", digest)
	}
	dir, held, err := holdFolder(digest)
	if err != nil {
		return nil, err
	}
	file, err := os.Open(filepath.Join(dir, wholeFile))
	if errors.Is(err, fs.ErrNotExist) {
		if err = complete(ctx, dir, label, fetch); err == nil {
			file, err = os.Open(filepath.Join(dir, wholeFile))
		}
	}
	if err != nil {
		return nil, errors.Join(err, held.Close())
	}
	_ = os.Chtimes(dir, time.Time{}, time.Now()) // its last use, for eviction
	return &Blob{file, held}, nil
}

func holdFolder(digest string) (dir string, held *hold.Hold, err error) {
	// A prune may remove the folder before the hold is taken.
	for range 10 {
		if dir, err = cache.Dir(filepath.Join(cachePart, digest)); err == nil {
			held, err = hold.Take(dir)
		}
		if !errors.Is(err, fs.ErrNotExist) {
			break
		}
	}
	return dir, held, err
}

func complete(ctx context.Context, dir, label string, fetch func(path string) error) error {
	fetching := flock.New(filepath.Join(dir, lockFile))
	defer fetching.Close()
	if _, err := fetching.TryLockContext(ctx, 50*time.Millisecond); err != nil {
		return err
	}
	whole, partial := filepath.Join(dir, wholeFile), filepath.Join(dir, partialFile)
	if _, err := os.Stat(whole); err == nil {
		return nil // another process fetched it meanwhile
	}
	if err := os.WriteFile(filepath.Join(dir, labelFile), []byte(label), 0o600); err != nil {
		return err
	}
	if err := fetch(partial); err != nil {
		return err
	}
	// Without the flush, a power cut could leave a blob that only looks whole.
	if err := flush.Path(partial); err != nil {
		return err
	}
	return os.Rename(partial, whole)
}

// Close lets the blob be evicted.
func (b *Blob) Close() error { return errors.Join(b.File.Close(), b.held.Close()) }

// Forget removes the blob with a digest, unless it is open.
func Forget(digest string) {
	if root, err := cache.Dir(cachePart); err == nil && filepath.IsLocal(digest) {
		_ = hold.Remove(filepath.Join(root, digest)) // eviction gets it later
	}
}

// Entry describes a blob, whole or not.
type Entry struct {
	Dir, Label string
	bytes      int64
	lastUsed   time.Time
}

// List returns the blobs, least recently used first.
func List() (entries []Entry) {
	root, _ := cache.Dir(cachePart)
	children, _ := os.ReadDir(root)
	for _, child := range children {
		info, err := child.Info()
		if err != nil {
			continue
		}
		e := Entry{Dir: filepath.Join(root, child.Name()), lastUsed: info.ModTime()}
		label, _ := os.ReadFile(filepath.Join(e.Dir, labelFile))
		e.Label = string(label)
		for _, name := range []string{wholeFile, partialFile} {
			if info, err := os.Stat(filepath.Join(e.Dir, name)); err == nil {
				e.bytes += info.Size()
			}
		}
		entries = append(entries, e)
	}
	slices.SortFunc(entries, func(a, b Entry) int { return a.lastUsed.Compare(b.lastUsed) })
	return entries
}

// Evict removes blobs that are not open, oldest first, until the rest fit the cache's limit.
func Evict() error {
	limit, err := cache.Limit()
	if err != nil {
		return err
	}
	entries := List()
	var total int64
	for _, e := range entries {
		total += e.bytes
	}
	for _, e := range entries {
		if total > limit && hold.Remove(e.Dir) == nil {
			total -= e.bytes
		}
	}
	return nil
}
