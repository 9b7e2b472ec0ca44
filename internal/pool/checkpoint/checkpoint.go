//go:build linux

// Package checkpoint keeps saved episodes on disk, within a quota, from one
// run of a pool to the next.
package checkpoint

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/docker/go-units"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/launch"
	"github.com/openenvvm/openenvvm/internal/store/cache"
	"github.com/openenvvm/openenvvm/internal/store/lease"
	"github.com/openenvvm/openenvvm/internal/store/snapshot"
	"github.com/openenvvm/openenvvm/internal/store/workdir"
	"github.com/openenvvm/openenvvm/internal/vm"
)

// The reasons for which a checkpoint is not made or not opened.
var (
	ErrUnknown = errors.New("there is no such checkpoint")
	ErrUnfit   = errors.New("the checkpoint no longer fits")
	ErrQuota   = errors.New("the checkpoints would be over their quota")
)

// Checkpoint describes one saved episode.
type Checkpoint struct {
	ID      string `json:"id"`
	Session string `json:"session"`
	Label   string `json:"label,omitempty"`
	// Package is the name of its package, unless that is the pool's only one, and the session asked for no change to it.
	Package string    `json:"package,omitempty"`
	Created time.Time `json:"created"`
	Bytes   int64     `json:"bytes"`
	// Unfit says why it cannot be started here, if it cannot.
	Unfit string `json:"unfit,omitempty"`
}

// Store has the checkpoints of a package's contents, wherever the package was
// when they were made. It also has those of earlier packages at its path, which
// no longer fit, so that they can be seen and deleted. It is safe for concurrent use.
type Store struct {
	*scope
	// folder is named after the package's path, and new checkpoints go into it.
	folder, contents string
	fit              vm.Compatibility
	request          launch.Request
}

// scope is what the stores of one pool share.
type scope struct {
	has    func(dir string) bool
	quota  int64
	suffix string
	// adding keeps two checkpoints from both taking the last of the quota.
	adding sync.Mutex
	// versions has, for a pool with one package, a store for each version that it has served, the latest last.
	versions atomic.Pointer[[]*Store]
}

// NewStore returns the store of a package, for VMs that have fit. The ids of new checkpoints end in suffix.
func NewStore(pkg *bundle.Bundle, fit vm.Compatibility, quota int64, suffix string) *Store {
	Publish()
	s := &Store{folder: folderOf(pkg.Dir), contents: contentsOf(pkg), fit: fit}
	s.scope = &scope{quota: quota, suffix: suffix, has: func(dir string) bool {
		r, _ := readRecord(dir)
		return slices.ContainsFunc(*s.versions.Load(), func(version *Store) bool {
			return filepath.Base(filepath.Dir(dir)) == version.folder || r.Contents == version.contents
		})
	}}
	s.versions.Store(&[]*Store{s})
	return s
}

// Replace has a store from [NewStore] list its checkpoints as they fit a later version of the package.
// One goroutine at a time may call it.
func (s *Store) Replace(pkg *bundle.Bundle, fit vm.Compatibility) {
	s.versions.Store(new(slices.Concat(*s.versions.Load(), []*Store{s.For(pkg, fit, launch.Request{})})))
}

func (s *Store) latest() *Store {
	versions := s.versions.Load()
	if versions == nil {
		return s
	}
	return (*versions)[len(*versions)-1]
}

// NewSharedStore returns the store of a pool with many packages, whose folders locate finds by their names.
// Checkpoints are added and used through [Store.For].
func NewSharedStore(locate func(name string) (dir string), quota int64, suffix string) *Store {
	return &Store{scope: &scope{quota: quota, suffix: suffix, has: func(dir string) bool {
		r, _ := readRecord(dir)
		return r.Request.Package != "" && filepath.Base(filepath.Dir(dir)) == folderOf(locate(r.Request.Package))
	}}}
}

// For returns the store as it is for the VMs of a request. It has the same checkpoints and quota.
func (s *Store) For(pkg *bundle.Bundle, fit vm.Compatibility, request launch.Request) *Store {
	return &Store{scope: s.scope, folder: folderOf(pkg.Dir), contents: contentsOf(pkg), fit: fit, request: request}
}

// Request returns what a checkpoint's session had asked for.
func (s *Store) Request(id string) (launch.Request, error) {
	dir, err := s.find(id)
	r, _ := readRecord(dir) // a damaged one is refused when it is used
	return r.Request, err
}

// Add keeps what capture writes into an empty folder, or nothing.
func (s *Store) Add(session, label string, capture func(dir string) error) (Checkpoint, error) {
	root, err := cache.Dir(filepath.Join(cachePart, s.folder))
	if err != nil {
		return Checkpoint{}, err
	}
	work, err := workdir.New(root, draftPrefix)
	if err != nil {
		return Checkpoint{}, err
	}
	defer work.Remove()
	id := strings.ToLower(rand.Text()) + s.suffix
	draft := filepath.Join(work.Path, id)
	text, _ := json.Marshal(record{Session: session, Label: label, Created: time.Now(), Contents: s.contents, Fit: s.fit, Request: s.request}) // plain data cannot fail
	if err := cmp.Or(os.Mkdir(draft, 0o700), os.WriteFile(filepath.Join(draft, recordFile), text, 0o600)); err != nil {
		return Checkpoint{}, err
	}
	if err := capture(draft); err != nil {
		return Checkpoint{}, err
	}
	if err := snapshot.Seal(draft); err != nil {
		return Checkpoint{}, err
	}

	s.adding.Lock()
	defer s.adding.Unlock()
	if used := diskUse(append([]string{draft}, s.dirs()...)); used > s.quota {
		return Checkpoint{}, fmt.Errorf("%w: %s of %s; delete some, or raise --checkpoint-quota", ErrQuota, units.BytesSize(float64(used)), units.BytesSize(float64(s.quota)))
	}
	dir := filepath.Join(root, id)
	if err := os.Rename(draft, dir); err != nil {
		return Checkpoint{}, err
	}
	Publish()
	return s.describe(dir), nil
}

func (s *Store) dirs() []string {
	return slices.DeleteFunc(allDirs(), func(dir string) bool { return !s.has(dir) })
}

func (s *Store) find(id string) (string, error) {
	for _, dir := range allDirs() {
		if filepath.Base(dir) == id && s.has(dir) {
			return dir, nil
		}
	}
	return "", unknown(id)
}

func unknown(id string) error {
	return fmt.Errorf("%w: %.64q; GET /_vm/checkpoints lists them", ErrUnknown, id)
}

func (s *Store) describe(dir string) Checkpoint {
	r, err := readRecord(dir)
	c := Checkpoint{ID: filepath.Base(dir), Session: r.Session, Label: r.Label, Package: r.Request.Package, Created: r.Created, Bytes: diskUse([]string{dir})}
	if err != nil || !snapshot.IsSound(dir) {
		c.Unfit = "its files are damaged"
	} else if s.request.Package != "" || r.Request.IsPlain() {
		// Whether another request's checkpoint fits is known only once its package is open.
		c.Unfit = s.fit.Changes(r.Fit)
	}
	return c
}

// List returns the checkpoints, oldest first.
func (s *Store) List() []Checkpoint {
	all := []Checkpoint{}
	for _, dir := range s.dirs() {
		// One that is being removed is left out, and not shown as damaged.
		if held, err := lease.Hold(dir); err == nil {
			all = append(all, s.latest().describe(dir))
			_ = held.Close()
		}
	}
	slices.SortFunc(all, func(a, b Checkpoint) int { return a.Created.Compare(b.Created) })
	return all
}

// Use calls restore with a checkpoint's folder, which no process deletes meanwhile.
func (s *Store) Use(id string, restore func(dir string) error) error {
	dir, err := s.find(id)
	if err != nil {
		return err
	}
	held, err := lease.Hold(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return unknown(id)
	} else if err != nil {
		return err
	}
	defer held.Close()
	if reason := s.describe(dir).Unfit; reason != "" {
		return fmt.Errorf("%w: %s; run the pool as it was when the checkpoint was made, or delete it", ErrUnfit, reason)
	}
	return restore(dir)
}

// Delete removes a checkpoint, once nothing is being restored from it. The sessions that were started from it go on.
func (s *Store) Delete(ctx context.Context, id string) error {
	dir, err := s.find(id)
	if err != nil {
		return err
	}
	defer Publish()
	for {
		if err := lease.Remove(dir); errors.Is(err, fs.ErrNotExist) {
			return unknown(id)
		} else if !errors.Is(err, lease.ErrInUse) {
			return err
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(20 * time.Millisecond):
		}
	}
}
