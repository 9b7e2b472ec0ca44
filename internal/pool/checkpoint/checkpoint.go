//go:build linux

// Package checkpoint keeps saved episodes on disk, within a quota, from one
// run of a pool to the next.
package checkpoint

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/docker/go-units"

	"github.com/openenvvm/openenvvm/internal/store/cache"
	"github.com/openenvvm/openenvvm/internal/store/snapshot"
	"github.com/openenvvm/openenvvm/internal/store/workdir"
	"github.com/openenvvm/openenvvm/internal/vm"
	"github.com/openenvvm/openenvvm/internal/vm/vmm"
)

const cachePart, recordFile = "checkpoints", "checkpoint.json"

// The reasons for which a checkpoint is not made or not opened.
var (
	ErrUnknown = errors.New("there is no such checkpoint")
	ErrUnfit   = errors.New("the checkpoint no longer fits")
	ErrQuota   = errors.New("the checkpoints would be over their quota")
)

// Checkpoint describes one saved episode.
type Checkpoint struct {
	ID      string    `json:"id"`
	Session string    `json:"session"`
	Created time.Time `json:"created"`
	Bytes   int64     `json:"bytes"`
	// Unfit says why it cannot be started here, if it cannot.
	Unfit string `json:"unfit,omitempty"`
}

type record struct {
	Session string
	Created time.Time
	Fit     vm.Fit
}

// Store has the checkpoints of the package at one path. It is safe for concurrent use.
type Store struct {
	name   string
	fit    vm.Fit
	quota  int64
	suffix string
	// using is held to read a checkpoint, and held alone to add or delete one.
	using sync.RWMutex
}

// NewStore returns the store of the package in dir, for VMs that have fit. The ids of new checkpoints end in suffix.
func NewStore(dir string, fit vm.Fit, quota int64, suffix string) *Store {
	if target, err := filepath.EvalSymlinks(dir); err == nil {
		dir = target
	}
	return &Store{name: filepath.Join(cachePart, cache.Key(dir)), fit: fit, quota: quota, suffix: suffix}
}

// Add keeps what capture writes into an empty folder, or nothing.
func (s *Store) Add(session string, capture func(dir string) error) (Checkpoint, error) {
	root, err := cache.Dir(s.name)
	if err != nil {
		return Checkpoint{}, err
	}
	work, err := workdir.New(root, "draft-")
	if err != nil {
		return Checkpoint{}, err
	}
	defer work.Remove()
	id := strings.ToLower(rand.Text()) + s.suffix
	draft := filepath.Join(work.Path, id)
	text, _ := json.Marshal(record{Session: session, Created: time.Now(), Fit: s.fit}) // plain data cannot fail
	if err := cmp.Or(os.Mkdir(draft, 0o700), os.WriteFile(filepath.Join(draft, recordFile), text, 0o600)); err != nil {
		return Checkpoint{}, err
	}
	if err := capture(draft); err != nil {
		return Checkpoint{}, err
	}
	if err := snapshot.Seal(draft); err != nil {
		return Checkpoint{}, err
	}

	s.using.Lock()
	defer s.using.Unlock()
	if used := diskUse(append([]string{draft}, s.dirs()...)); used > s.quota {
		return Checkpoint{}, fmt.Errorf("%w: %s of %s; delete some, or raise --checkpoint-quota", ErrQuota, units.BytesSize(float64(used)), units.BytesSize(float64(s.quota)))
	}
	dir := filepath.Join(root, id)
	if err := os.Rename(draft, dir); err != nil {
		return Checkpoint{}, err
	}
	return s.describe(dir), nil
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

// All returns the folders of every package's checkpoints.
func All() (dirs []string) {
	root, _ := cache.Dir(cachePart)
	for _, store := range inFolder(root) {
		dirs = append(dirs, inFolder(store)...)
	}
	return dirs
}

func (s *Store) dirs() []string {
	root, _ := cache.Dir(s.name)
	return inFolder(root)
}

// inFolder leaves out drafts.
func inFolder(root string) (dirs []string) {
	entries, _ := os.ReadDir(root)
	for _, entry := range entries {
		if !strings.Contains(entry.Name(), "-") {
			dirs = append(dirs, filepath.Join(root, entry.Name()))
		}
	}
	return dirs
}

func (s *Store) find(id string) (string, error) {
	dirs := s.dirs()
	if at := slices.IndexFunc(dirs, func(dir string) bool { return filepath.Base(dir) == id }); at >= 0 {
		return dirs[at], nil
	}
	return "", fmt.Errorf("%w: %.64q; GET /_vm/checkpoints lists them", ErrUnknown, id)
}

func (s *Store) describe(dir string) Checkpoint {
	var r record
	text, _ := os.ReadFile(filepath.Join(dir, recordFile))
	damaged := json.Unmarshal(text, &r) != nil || !snapshot.IsSound(dir)
	c := Checkpoint{ID: filepath.Base(dir), Session: r.Session, Created: r.Created, Bytes: diskUse([]string{dir})}
	if damaged {
		c.Unfit = "its files are damaged"
	} else {
		c.Unfit = s.fit.Changes(r.Fit)
	}
	return c
}

// List returns the checkpoints, oldest first.
func (s *Store) List() []Checkpoint {
	s.using.RLock()
	defer s.using.RUnlock()
	all := []Checkpoint{}
	for _, dir := range s.dirs() {
		all = append(all, s.describe(dir))
	}
	slices.SortFunc(all, func(a, b Checkpoint) int { return a.Created.Compare(b.Created) })
	return all
}

// Use calls restore with a checkpoint's folder, which is not deleted meanwhile.
func (s *Store) Use(id string, restore func(dir string) error) error {
	s.using.RLock()
	defer s.using.RUnlock()
	dir, err := s.find(id)
	if err != nil {
		return err
	}
	if reason := s.describe(dir).Unfit; reason != "" {
		return fmt.Errorf("%w: %s; run the pool as it was when the checkpoint was made, or delete it", ErrUnfit, reason)
	}
	return restore(dir)
}

// Delete removes a checkpoint. The sessions that were started from it go on.
func (s *Store) Delete(id string) error {
	s.using.Lock()
	defer s.using.Unlock()
	dir, err := s.find(id)
	if err != nil {
		return err
	}
	return os.RemoveAll(dir)
}
