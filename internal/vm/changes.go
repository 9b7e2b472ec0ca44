//go:build linux

package vm

import (
	"os"
	"path/filepath"
)

// ChangedBytes returns the size of the pages that each clone of the capture in dir copies.
func ChangedBytes(dir string) (int64, error) {
	info, err := os.Stat(filepath.Join(dir, pagesFile))
	if err != nil {
		return 0, err
	}
	return info.Size(), nil
}
