package main

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/openenvvm/openenvvm/internal/host/owner"
)

// checkReportFolder comes first, as a report that cannot be written is better known before the work than after.
func checkReportFolder(path string) error {
	if info, err := os.Stat(filepath.Dir(path)); err != nil || !info.IsDir() {
		return fmt.Errorf("there is no folder for the report %s; make it first", path)
	}
	return nil
}

// writeReport gives a new file to whoever called sudo.
func writeReport(path string, text []byte) error {
	defer owner.Track(path)()
	return os.WriteFile(path, text, 0o644)
}
