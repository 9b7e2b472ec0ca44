// Package workdir makes temporary folders that are cleaned up after a crash. Each is locked while
// its owner lives, and making a new one removes those that are unlocked.
package workdir

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/gofrs/flock"

	"github.com/openenvvm/openenvvm/internal/store/digest"
)

const lockName = ".lock"

// Dir is a temporary folder, private to its owner.
type Dir struct {
	Path string
	lock *flock.Flock
}

// New makes a folder in parent whose name starts with prefix, after removing
// any such folder whose owner has died.
func New(parent, prefix string) (*Dir, error) {
	Sweep(parent, prefix)
	// Another process may sweep the folder away before it is locked.
	for range 100 {
		path, err := os.MkdirTemp(parent, prefix)
		if err != nil {
			return nil, err
		}
		dir, err := claim(path)
		if dir != nil {
			return dir, nil
		}
		if err != nil && !errors.Is(err, os.ErrNotExist) {
			return nil, errors.Join(err, os.RemoveAll(path))
		}
	}
	return nil, fmt.Errorf("cannot lock a temporary folder in %s", parent)
}

// Remove deletes the folder and all that it holds.
func (d *Dir) Remove() error {
	// Windows cannot delete the lock file until it is closed, hence the second pass.
	_ = digest.RemoveAll(d.Path)
	return errors.Join(d.lock.Close(), os.RemoveAll(d.Path))
}

// claim locks a new folder. It returns nil if a sweep has taken it.
func claim(path string) (*Dir, error) {
	lock := flock.New(filepath.Join(path, lockName))
	if locked, err := lock.TryLock(); !locked {
		return nil, err
	}
	if _, err := os.Stat(lock.Path()); err != nil {
		return nil, errors.Join(err, lock.Close())
	}
	return &Dir{Path: path, lock: lock}, nil
}

// Sweep removes the folders in parent whose names start with prefix, and whose owners have died.
func Sweep(parent, prefix string) {
	entries, _ := os.ReadDir(parent)
	for _, entry := range entries {
		suffix, ours := strings.CutPrefix(entry.Name(), prefix)
		if !ours || !entry.IsDir() || suffix == "" || strings.Trim(suffix, "0123456789") != "" {
			continue
		}
		removeIfAbandoned(filepath.Join(parent, entry.Name()))
	}
}

// removeIfAbandoned never creates the lock file. If it did, the folder's maker could create and lock another during the removal.
func removeIfAbandoned(path string) {
	// An empty folder may be about to be locked. It goes in one step, and its maker then makes another.
	if os.Remove(path) == nil {
		return
	}
	// The lock file is a folder's first, so one that has only other files was already being removed.
	lock := flock.New(filepath.Join(path, lockName), flock.SetFlag(os.O_RDONLY))
	if locked, err := lock.TryLock(); locked || errors.Is(err, os.ErrNotExist) {
		_ = (&Dir{Path: path, lock: lock}).Remove() // what stays is tried again next time
	}
}
