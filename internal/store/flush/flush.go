// Package flush writes files out, so that a power cut cannot leave something that only looks whole.
package flush

import (
	"errors"
	"os"
	"path/filepath"
	"runtime"
)

// Path writes out a file, or the names in a folder. Windows cannot flush a folder.
func Path(path string) error {
	access := os.O_RDONLY
	if runtime.GOOS == "windows" {
		access = os.O_RDWR // it flushes only a file that is open for writing
	}
	file, err := os.OpenFile(path, access, 0)
	if err != nil {
		return err
	}
	return errors.Join(file.Sync(), file.Close())
}

// Files writes out the files in dir.
func Files(dir string) error {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if err := Path(filepath.Join(dir, entry.Name())); err != nil {
			return err
		}
	}
	return nil
}
