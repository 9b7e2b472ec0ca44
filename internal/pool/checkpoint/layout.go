//go:build linux

package checkpoint

import (
	"cmp"
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/launch"
	"github.com/openenvvm/openenvvm/internal/store/cache"
	"github.com/openenvvm/openenvvm/internal/store/snapshot"
	"github.com/openenvvm/openenvvm/internal/vm"
	"github.com/openenvvm/openenvvm/internal/vm/vmm"
)

// A checkpoint is in checkpoints/FOLDER/ID, where FOLDER is a digest of the path that its package had.
const cachePart, recordFile, draftPrefix = "checkpoints", "checkpoint.json", "draft-"

type record struct {
	Session string
	Label   string
	Created time.Time
	// Contents is a digest of the package's files and size.
	Contents string
	Fit      vm.Compatibility
	Request  launch.Request `json:",omitzero"`
}

func readRecord(dir string) (r record, err error) {
	text, err := os.ReadFile(filepath.Join(dir, recordFile))
	if err == nil {
		err = json.Unmarshal(text, &r)
	}
	// The first release kept the same digest only here.
	r.Contents = cmp.Or(r.Contents, r.Fit["the package"])
	return r, err
}

// contentsOf must stay as it is, or stored checkpoints would no longer follow their package.
func contentsOf(pkg *bundle.Bundle) string { return cache.Key(pkg.Metadata.Files, pkg.Machine) }

func folderOf(dir string) string {
	if target, err := filepath.EvalSymlinks(dir); err == nil {
		return cache.Key(target)
	}
	return cache.Key(dir)
}

// Entries returns every package's checkpoints, as entries of the cache.
func Entries() (entries []snapshot.Entry) {
	for _, dir := range allDirs() {
		r, _ := readRecord(dir) // a damaged one is listed too
		entries = append(entries, snapshot.Describe(dir, "checkpoint", r.Label))
	}
	return entries
}

func allDirs() (dirs []string) {
	root, _ := cache.Dir(cachePart)
	for _, folder := range inFolder(root) {
		dirs = append(dirs, inFolder(folder)...)
	}
	return dirs
}

// inFolder leaves out drafts.
func inFolder(root string) (dirs []string) {
	entries, _ := os.ReadDir(root)
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), draftPrefix) {
			dirs = append(dirs, filepath.Join(root, entry.Name()))
		}
	}
	return dirs
}

// diskUse counts each memory file once, and not that of the first folder, which
// the warm snapshot has anyway.
func diskUse(dirs []string) (bytes int64) {
	counted := map[uint64]bool{}
	for i, dir := range dirs {
		files, _ := os.ReadDir(dir)
		for _, file := range files {
			var stat syscall.Stat_t
			if syscall.Stat(filepath.Join(dir, file.Name()), &stat) == nil && !counted[stat.Ino] && (i > 0 || file.Name() != vmm.MemoryFile) {
				bytes += stat.Blocks * 512
			}
			counted[stat.Ino] = true
		}
	}
	return bytes
}
