//go:build linux

package snapshot

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// sealFile lists the other files of a snapshot as they were when it was built.
// Hashing them at each start would take longer than the restore.
const sealFile = "seal"

// Seal flushes the files before it vouches for them, so that a power cut cannot
// leave a snapshot that looks whole.
func Seal(dir string) error {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		file, err := os.Open(filepath.Join(dir, entry.Name()))
		if err != nil {
			return err
		}
		if err := errors.Join(file.Sync(), file.Close()); err != nil {
			return err
		}
	}
	text, err := listing(dir)
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, sealFile), []byte(text), 0o600)
}

// IsSound reports that a folder is as it was when it was sealed.
func IsSound(dir string) bool {
	sealed, err := os.ReadFile(filepath.Join(dir, sealFile))
	if err != nil {
		return false
	}
	text, err := listing(dir)
	return err == nil && text == string(sealed)
}

func listing(dir string) (string, error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return "", err
	}
	var text strings.Builder
	for _, entry := range entries {
		if entry.Name() == sealFile {
			continue
		}
		info, err := entry.Info()
		if err != nil {
			return "", err
		}
		fmt.Fprintln(&text, entry.Name(), info.Size(), info.ModTime().UnixNano())
	}
	return text.String(), nil
}
