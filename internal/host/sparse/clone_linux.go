package sparse

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

func clone(dst, src *os.File) error { return unix.IoctlFileClone(int(dst.Fd()), int(src.Fd())) }

// SharesBlocks reports whether [Copy] can share blocks between files in dir. It tries, since that depends on how a file system was made.
func SharesBlocks(dir string) (bool, error) {
	var files [2]*os.File
	for i := range files {
		file, err := os.CreateTemp(dir, "clone-")
		if err != nil {
			return false, err
		}
		defer file.Close()
		files[i] = file
		_, err = file.Write(make([]byte, 4096))
		if err := errors.Join(err, os.Remove(file.Name())); err != nil {
			return false, err
		}
	}
	return clone(files[0], files[1]) == nil, nil
}
