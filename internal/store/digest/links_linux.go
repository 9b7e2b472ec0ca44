package digest

import (
	"io/fs"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/openenvvm/openenvvm/internal/store/cache"
)

// Memos are keyed on a file's change time, which every link and unlink moves too. So code that links or
// removes a file that packages share must use these functions, which carry the memo over.

// openFlags make the open safe if a link or a pipe has taken the file's place.
const openFlags = os.O_RDONLY | unix.O_NOFOLLOW | unix.O_NONBLOCK

// Link is [os.Link], and keeps the file's digest remembered.
func Link(from, to string) error {
	link := func() error { return os.Link(from, to) }
	file, err := os.OpenFile(from, openFlags, 0)
	if err != nil {
		return link()
	}
	defer file.Close()
	return keepMemo(file, link)
}

// RemoveAll is [os.RemoveAll] for a folder. It keeps the memos of the files that have hard links elsewhere, and removes the others.
func RemoveAll(dir string) error {
	if info, err := os.Lstat(dir); err == nil && info.IsDir() {
		if root, err := os.OpenRoot(dir); err == nil {
			defer root.Close()
			if opened, err := root.Stat("."); err == nil && os.SameFile(info, opened) {
				settleMemos(root)
			}
		}
	}
	return os.RemoveAll(dir)
}

// settleMemos removes the files that have other hard links, and the memos of those that have
// none. Errors are dropped, since removing the folder then meets them again.
func settleMemos(root *os.Root) {
	memos, err := cache.Path(cachePart)
	if err != nil {
		return
	}
	_ = fs.WalkDir(root.FS(), ".", func(name string, entry fs.DirEntry, walkErr error) error {
		if walkErr == nil && entry.Type().IsRegular() {
			settleMemo(memos, root, name)
		}
		return nil
	})
}

func settleMemo(memos string, root *os.Root, name string) {
	if info, err := root.Lstat(name); err == nil && info.Sys().(*syscall.Stat_t).Nlink == 1 {
		_ = os.Remove(memoOf(memos, info)) // most files have none
	} else if file, err := root.OpenFile(name, openFlags, 0); err == nil {
		_, _ = keepMemo(file, func() error { return root.Remove(name) }), file.Close()
	}
}

// keepMemo runs relink, and moves the file's memo to its new identity if nobody can have written to it meanwhile.
func keepMemo(file *os.File, relink func() error) error {
	dir, err := cache.Dir(cachePart)
	if err != nil {
		return relink()
	}
	defer lockMemos(dir)()
	// Linux grants a read lease on a file only while nobody has the file open for writing, and takes it back when somebody asks to.
	if _, err := unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_RDLCK); err != nil {
		return relink()
	}
	defer unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_UNLCK) //nolint:errcheck // it also ends with the descriptor
	before, beforeErr := file.Stat()
	err = relink()
	after, afterErr := file.Stat()
	if held, _ := unix.FcntlInt(file.Fd(), unix.F_GETLEASE, 0); held == unix.F_RDLCK && beforeErr == nil && afterErr == nil {
		_ = os.Rename(memoOf(dir, before), memoOf(dir, after)) // a file that was never hashed has none
	}
	return err
}
