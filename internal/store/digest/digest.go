// Package digest hashes large files, and remembers each result until its file changes.
package digest

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"hash/crc32"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/gofrs/flock"

	"github.com/openenvvm/openenvvm/internal/store/cache"
)

const cachePart, lockFile = "digests", "lock"

// memoLife is how long Sweep keeps a memo. A memo does not name its file, so only its age can hint that the file has gone.
const memoLife = 30 * 24 * time.Hour

// hashing holds striped locks, so that a layer that many packages share is hashed once when they are opened together.
var hashing [64]sync.Mutex

// Of returns a file's SHA-256 digest, in hex, and its size. It reads the file unless the cache remembers it.
func Of(ctx context.Context, file *os.File) (sum string, size int64, err error) {
	dir, err := cache.Dir(cachePart)
	if err != nil {
		return "", 0, err
	}
	info, sum, err := recall(dir, file)
	if err != nil {
		return "", 0, err
	} else if sum != "" {
		return sum, info.Size(), nil
	}
	memo := memoOf(dir, info)
	lock := &hashing[crc32.ChecksumIEEE([]byte(memo))%uint32(len(hashing))]
	lock.Lock()
	defer lock.Unlock()
	if sum = readMemo(memo); sum != "" {
		return sum, info.Size(), nil
	}
	if sum, err = Compute(ctx, file, info.Size()); err != nil {
		return "", 0, err
	}
	_ = os.WriteFile(memo, []byte(sum), 0o600) // without it the file is only hashed again
	return sum, info.Size(), nil
}

// recall returns a file's status and its remembered digest (its memo), which is empty if there is none.
func recall(dir string, file *os.File) (_ fs.FileInfo, sum string, _ error) {
	defer lockMemos(dir)()
	info, err := file.Stat()
	if err != nil {
		return nil, "", err
	}
	return info, readMemo(memoOf(dir, info)), nil
}

// lockMemos locks the memos across processes, so that none looks one up between a file's new link and the memo's rename.
func lockMemos(dir string) (unlock func()) {
	lock := flock.New(filepath.Join(dir, lockFile))
	_ = lock.Lock() // without it a file may be hashed again
	return func() { _ = lock.Close() }
}

// memoOf returns the path of a file's memo. The key includes the modification time, since
// a write just after a link may leave the change time as it is.
func memoOf(dir string, info fs.FileInfo) string {
	return filepath.Join(dir, cache.Key(cache.Identity(info), info.ModTime().UnixNano()))
}

func readMemo(path string) string {
	if sum, _ := os.ReadFile(path); len(sum) == 2*sha256.Size {
		return string(sum)
	}
	return ""
}

// Sweep removes old memos. A file that loses its memo is only hashed again.
func Sweep() error {
	dir, err := cache.Dir(cachePart)
	if err != nil {
		return err
	}
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && entry.Name() != lockFile && time.Since(info.ModTime()) > memoLife {
			_ = os.Remove(filepath.Join(dir, entry.Name())) // the next sweep tries again
		}
	}
	return err
}

// Compute hashes the start of a file, and remembers nothing.
func Compute(ctx context.Context, file *os.File, size int64) (string, error) {
	hash := sha256.New()
	buffer := make([]byte, 1<<20)
	for at := int64(0); at < size; at += int64(len(buffer)) {
		if ctx.Err() != nil {
			return "", context.Cause(ctx)
		}
		n, err := file.ReadAt(buffer, at)
		if err != nil && !errors.Is(err, io.EOF) {
			return "", err
		}
		hash.Write(buffer[:n])
	}
	return hex.EncodeToString(hash.Sum(nil)), nil
}
