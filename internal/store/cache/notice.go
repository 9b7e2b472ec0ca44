package cache

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// maxNotice bounds what is read of another user's file.
const maxNotice = 1 << 20

// Post puts a small file beside this user's private folder, for other users to read. An empty text removes it.
func Post(name string, text []byte) error {
	own, err := Dir("")
	if err != nil {
		return err
	}
	path := own + "." + name
	if len(text) == 0 {
		if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return nil
	}
	draft, err := os.CreateTemp(own, "notice-")
	if err != nil {
		return err
	}
	defer os.Remove(draft.Name())
	_, err = draft.Write(text)
	if err := errors.Join(err, draft.Chmod(0o644), draft.Close()); err != nil {
		return err
	}
	return os.Rename(draft.Name(), path)
}

// Notices returns what other users have posted under a name, in this cache and in root's.
func Notices(name string) (texts [][]byte) {
	eachPosted(func(path string, inOwnCache bool) {
		user, posted := strings.CutSuffix(filepath.Base(path), "."+name)
		if posted && (!inOwnCache || user != userFolder()) {
			texts = append(texts, readNotice(path))
		}
	})
	return texts
}

// eachPosted visits the files that lie beside the users' folders, in this cache and in root's.
func eachPosted(visit func(path string, inOwnCache bool)) {
	own, err := root()
	if err != nil {
		return
	}
	for _, dir := range slices.Compact([]string{own, systemRoot}) {
		entries, _ := os.ReadDir(dir)
		for _, entry := range entries {
			if entry.Type().IsRegular() {
				visit(filepath.Join(dir, entry.Name()), dir == own)
			}
		}
	}
}

func readNotice(path string) []byte {
	file, err := os.Open(path)
	if err != nil {
		return nil
	}
	defer file.Close()
	text, _ := io.ReadAll(io.LimitReader(file, maxNotice)) // its reader finds a short one malformed
	return text
}
