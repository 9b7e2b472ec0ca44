//go:build linux

// Package paused keeps sessions on disk while they have no VM, and passes those of a pool that has gone to the next.
//
// Each pool has a folder in the cache, which it locks for as long as it runs, with a folder in that for each session
// that has been paused. A session is paused exactly while its folder has a record.
package paused

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/docker/go-units"

	"github.com/openenvvm/openenvvm/internal/host/memory"
	"github.com/openenvvm/openenvvm/internal/store/cache"
	"github.com/openenvvm/openenvvm/internal/store/workdir"
)

// A private pool's folder is removed when its process has gone. Other pools' folders stay as long as they contain a session.
const cachePart, privatePrefix, lastingPrefix = "sessions", "private-", "pool-"

// The reasons for which a session is not paused or not resumed.
var (
	ErrQuota   = errors.New("the paused sessions would be over their quota")
	ErrDamaged = errors.New("its saved files are damaged")
)

// Config says how a pool keeps its paused sessions.
type Config struct {
	// Quota is the disk space that paused sessions may take. Zero turns pausing off.
	Quota int64
	// IdleTimeout is how long a paused session lasts without a request.
	IdleTimeout time.Duration
	// Pool is the pool's address, which its replacement shares. If it is empty, the pool is
	// private: it neither hands sessions over nor inherits any.
	Pool string
}

// Store is one pool's paused sessions. It is safe for concurrent use.
type Store struct {
	Config
	// Dir is the pool's folder.
	Dir string
	// InMemory is set if the cache is on tmpfs, where a pause frees almost no memory.
	InMemory bool

	work     *workdir.Dir
	removing sync.WaitGroup
	// linking stops two sessions from both copying one package.
	linking sync.Mutex

	mu   sync.Mutex
	used int64
	// orphans are those that the last look found, by their folders.
	orphans map[string]*Orphan
}

// Open gives a pool its folder. The caller closes the store.
func Open(config Config) (*Store, error) {
	root, err := cache.Dir(cachePart)
	if err != nil {
		return nil, err
	}
	work, err := workdir.New(root, privatePrefix)
	if err != nil {
		return nil, err
	}
	s := &Store{Config: config, Dir: work.Path, work: work}
	if !s.IsPrivate() {
		// The folder is locked before the rename, so no other pool ever sees it unlocked.
		s.Dir = filepath.Join(root, lastingPrefix+strings.TrimPrefix(filepath.Base(work.Path), privatePrefix))
		if err := os.Rename(work.Path, s.Dir); err != nil {
			return nil, errors.Join(err, work.Remove())
		}
	}
	s.InMemory = memory.IsOnTmpfs(root)
	return s, nil
}

// IsPrivate reports whether the pool's sessions end with it.
func (s *Store) IsPrivate() bool { return s.Pool == "" || s.Quota == 0 }

// Close leaves the sessions that are paused to the next pool.
func (s *Store) Close() {
	s.removing.Wait()
	if !s.IsPrivate() {
		removeIfEmpty(s.Dir)
	}
	_ = s.work.Remove() // a lasting pool's folder was renamed, so this only unlocks it
}

// Bytes returns what counts against the quota.
func (s *Store) Bytes() int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.total()
}

func (s *Store) total() int64 {
	bytes := s.used
	for _, o := range s.orphans {
		bytes += o.record.Bytes
	}
	return bytes
}

// CheckQuota returns [ErrQuota] if that many more bytes do not fit now.
func (s *Store) CheckQuota(bytes int64) error { return s.count(bytes, true, false) }

// count checks bytes against the quota, or adds them to what is used, or does both at once.
func (s *Store) count(bytes int64, check, add bool) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if total := s.total() + bytes; check && (total > s.Quota || s.Quota == 0) {
		return fmt.Errorf("%w: %s of %s; delete some, or raise --pause-quota", ErrQuota, units.BytesSize(float64(total)), units.BytesSize(float64(s.Quota)))
	}
	if add {
		s.used += bytes
	}
	return nil
}

// sessionsIn returns the folders of a pool's sessions.
func sessionsIn(pool string) (dirs []string, err error) {
	entries, err := os.ReadDir(pool)
	for _, entry := range entries {
		if entry.IsDir() {
			dirs = append(dirs, filepath.Join(pool, entry.Name()))
		}
	}
	return dirs, err
}

func removeIfEmpty(pool string) {
	if dirs, err := sessionsIn(pool); err == nil && len(dirs) == 0 {
		_ = os.RemoveAll(pool) // the next pool tries again
	}
}
