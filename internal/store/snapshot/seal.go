//go:build linux

package snapshot

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/openenvvm/openenvvm/internal/host/identity"
	"github.com/openenvvm/openenvvm/internal/store/flush"
)

const (
	// sealFile lists the name, size and time of a snapshot's other files, as they were when it was built. It is used to
	// detect damage, since hashing the files at each start would take longer than the restore.
	sealFile = "seal"
	// HintPrefix starts the name of an optional file, which may be added after the snapshot is sealed.
	HintPrefix = "hint-"
	// writeBack is twice the time after which Linux writes a dirty file to disk by itself.
	writeBack = time.Minute
)

// Seal records a folder's files, for IsSound to check. It flushes them first, so that a
// power cut cannot leave a snapshot that only looks whole.
func Seal(dir string) error {
	if err := flush.Files(dir); err != nil {
		return err
	}
	return writeSeal(dir, sealFile)
}

// sealUntilBoot writes a seal that is valid only until the host next boots, and so needs no flush.
func sealUntilBoot(dir string) error { return writeSeal(dir, bootSealFile()) }

func bootSealFile() string { return sealFile + "-" + identity.Boot() }

func writeSeal(dir, name string) error {
	text, err := listing(dir)
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600)
}

// keepAcrossBoots replaces a sound snapshot's seal for this boot with a lasting one. It does so only
// once Linux has had time to write the files out, so that the flush is quick.
func keepAcrossBoots(dir string) {
	info, err := os.Stat(filepath.Join(dir, bootSealFile()))
	if err == nil && time.Since(info.ModTime()) > writeBack && !matchesSeal(dir, sealFile) && IsSound(dir) {
		_ = Seal(dir) // on failure, it is only built again after a boot
	}
}

// IsSound reports whether a folder is unchanged since it was sealed.
func IsSound(dir string) bool { return matchesSeal(dir, sealFile) || matchesSeal(dir, bootSealFile()) }

func matchesSeal(dir, name string) bool {
	sealed, err := os.ReadFile(filepath.Join(dir, name))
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
		if strings.HasPrefix(entry.Name(), sealFile) || strings.HasPrefix(entry.Name(), HintPrefix) {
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
