//go:build unix

// Package lease is the one judge of which folders of the cache are in use, by
// this process or by any other. Whatever reads a folder holds a lease on it,
// and whatever removes one does so here.
package lease

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"github.com/openenvvm/openenvvm/internal/store/digest"
)

// ErrInUse refuses to remove a folder on which somebody holds a lease.
var ErrInUse = errors.New("it is in use")

// Lease keeps a folder from being removed. It ends with its process at the latest.
type Lease struct{ folder *os.File }

// Hold takes a lease on dir, or returns [fs.ErrNotExist] if that has gone. The caller closes it.
func Hold(dir string) (*Lease, error) {
	folder, err := lock(dir, unix.LOCK_SH)
	if err != nil {
		return nil, err
	}
	return &Lease{folder}, nil
}

// Close ends the lease.
func (l *Lease) Close() error { return unlock(l.folder) }

// InUse reports whether somebody holds a lease on dir.
func InUse(dir string) bool {
	return errors.Is(whileUnused(dir, func(string) error { return nil }), ErrInUse)
}

// Remove deletes dir and all that it holds, or returns [ErrInUse].
func Remove(dir string) error { return whileUnused(dir, digest.RemoveAll) }

func whileUnused(dir string, do func(dir string) error) error {
	folder, err := lock(dir, unix.LOCK_EX|unix.LOCK_NB)
	if errors.Is(err, unix.EWOULDBLOCK) {
		return fmt.Errorf("%s: %w", dir, ErrInUse)
	} else if err != nil {
		return err
	}
	return errors.Join(do(dir), unlock(folder))
}

func lock(dir string, how int) (*os.File, error) {
	folder, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(folder.Fd()), how); err != nil {
		return nil, errors.Join(err, folder.Close())
	}
	// The folder may have been removed or replaced before the lock was given.
	locked, _ := folder.Stat()
	if current, err := os.Stat(dir); err != nil || !os.SameFile(locked, current) {
		return nil, errors.Join(&fs.PathError{Op: "lock", Path: dir, Err: fs.ErrNotExist}, unlock(folder))
	}
	return folder, nil
}

// unlock does not leave it to the close, since a child that is about to exec still shares the descriptor.
func unlock(folder *os.File) error {
	return errors.Join(unix.Flock(int(folder.Fd()), unix.LOCK_UN), folder.Close())
}
