//go:build linux

package checkpoint

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/openenvvm/openenvvm/internal/launch"
	"github.com/openenvvm/openenvvm/internal/pool/tokens"
	"github.com/openenvvm/openenvvm/internal/store/cache"
	"github.com/openenvvm/openenvvm/internal/store/diskuse"
	"github.com/openenvvm/openenvvm/internal/store/flush"
	"github.com/openenvvm/openenvvm/internal/store/snapshot"
	"github.com/openenvvm/openenvvm/internal/store/workdir"
	"github.com/openenvvm/openenvvm/internal/vm"
	"github.com/openenvvm/openenvvm/internal/vm/vmm"
)

// A checkpoint is in checkpoints/FOLDER/ID. Earlier releases had a FOLDER for each package. New checkpoints all go in newFolder.
const cachePart, newFolder, recordFile, draftPrefix = "checkpoints", "all", "checkpoint.json", "draft-"

// packageFolder is not covered by the checkpoint's seal, since old checkpoints get it later. Its files have their own digests.
const packageFolder = snapshot.HintPrefix + "package"

type record struct {
	Session   string
	Owner     string `json:",omitempty"`
	Label     string
	Created   time.Time
	Fit       vm.Compatibility
	Request   launch.Request `json:",omitzero"`
	OwnEgress bool           `json:",omitempty"`
}

// Saved is a checkpoint in its folder.
type Saved struct {
	Checkpoint
	Dir string
	// These come from its [Source]. Earlier releases left the package's name empty in a single-package pool.
	Request   launch.Request
	Fit       vm.Compatibility
	OwnEgress bool
}

func readRecord(dir string) (r record, err error) {
	text, err := os.ReadFile(filepath.Join(dir, recordFile))
	if err == nil {
		err = json.Unmarshal(text, &r)
	}
	return r, err
}

func read(dir string) Saved {
	r, err := readRecord(dir)
	c := Checkpoint{
		ID: filepath.Base(dir), Session: r.Session, Owner: r.Owner, Label: r.Label,
		Package: tokens.Unqualify(r.Request.Package, r.Owner), Created: r.Created, Bytes: quotaUsed(dir, nil),
	}
	if err != nil || !snapshot.IsSound(dir) {
		c.Unfit = "its files are damaged"
	}
	return Saved{c, dir, r.Request, r.Fit, r.OwnEgress}
}

// Fits returns an [*UnfitError] unless VMs with this compatibility can resume the episode.
func (s Saved) Fits(now vm.Compatibility) error {
	unfit := &UnfitError{Reason: now.Changes(s.Fit)}
	if unfit.Reason == "" {
		return nil
	} else if now.HasPackageOf(s.Fit) || s.PackageDir() != "" {
		unfit.Committable = s.ID
	}
	return unfit
}

// PackageDir returns the folder of the checkpoint's copy of its package, or "" if it has none.
func (s Saved) PackageDir() string {
	dir := filepath.Join(s.Dir, packageFolder)
	if _, err := os.Stat(dir); err != nil {
		return ""
	}
	return dir
}

// KeepPackage adds a copy of its package to a checkpoint from an earlier release.
func (s Saved) KeepPackage(ctx context.Context, version Version) error {
	if err := keepPackage(ctx, s.Dir, version); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil // another request has just done so
}

func keepPackage(ctx context.Context, dir string, version Version) error {
	return KeepPackage(ctx, dir, filepath.Dir(dir), version, nil)
}

// KeepPackage atomically puts a package's files in dir, where [Saved.PackageDir] finds them. It works in a temporary folder under
// drafts. Each file is hard-linked from the version, or else from another checkpoint or a sibling, or else copied.
func KeepPackage(ctx context.Context, dir, drafts string, version Version, siblings []string) error {
	work, err := workdir.New(drafts, draftPrefix)
	if err != nil {
		return err
	}
	defer work.Remove()
	others := append(allDirs(), siblings...)
	for i := range others {
		others[i] = filepath.Join(others[i], packageFolder)
	}
	draft := filepath.Join(work.Path, packageFolder)
	if err := cmp.Or(os.Mkdir(draft, 0o700), version.KeepIn(ctx, draft, others), flush.Files(draft)); err != nil {
		return fmt.Errorf("keeping the package's files: %w", err)
	}
	return os.Rename(draft, filepath.Join(dir, packageFolder))
}

// Entries returns every checkpoint, as entries of the cache.
func Entries() (entries []snapshot.Entry) {
	for _, dir := range allDirs() {
		entries = append(entries, snapshot.Describe(dir, "checkpoint", read(dir).Label))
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

// inFolder returns the paths in root, except drafts.
func inFolder(root string) (dirs []string) {
	entries, _ := os.ReadDir(root)
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), draftPrefix) {
			dirs = append(dirs, filepath.Join(root, entry.Name()))
		}
	}
	return dirs
}

// quotaUsed returns the disk space of the latest checkpoint and the others. It does not count the latest's snapshot
// and package, which the pool has anyway, or package files that are also linked elsewhere.
func quotaUsed(latest string, others []string) int64 {
	var tally diskuse.Tally
	tally.Add(latest, func(name string) diskuse.Rule {
		if name == vmm.MemoryFile && !vm.HasMergedMemory(latest) {
			return diskuse.Never
		}
		return diskuse.Always
	})
	for _, dir := range others {
		tally.Add(dir, func(string) diskuse.Rule { return diskuse.Always })
		tally.Add(filepath.Join(dir, packageFolder), func(string) diskuse.Rule { return diskuse.IfOnlyHere })
	}
	return tally.Bytes()
}
