//go:build linux

package paused

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/openenvvm/openenvvm/internal/launch"
	"github.com/openenvvm/openenvvm/internal/pool/checkpoint"
	"github.com/openenvvm/openenvvm/internal/store/digest"
	"github.com/openenvvm/openenvvm/internal/store/flush"
	"github.com/openenvvm/openenvvm/internal/vm"
)

const recordFile = "record.json"

// record is read by later releases, so do not rename its fields.
type record struct {
	// Capture is the name of the folder, beside the record, that has the VM.
	Capture  string
	Checksum uint32
	Bytes    int64

	Request launch.Request
	Fit     vm.Compatibility
	// Pool and IdleTimeout are those of the pool that wrote the record.
	Pool        string
	IdleTimeout time.Duration
	Session     json.RawMessage
}

// Entry is one session's folder, which is created on first use. Update and Bytes are safe for concurrent use. The other methods are not.
type Entry struct {
	store *Store
	dir   string
	// describe returns the session's state outside its VM, to be stored as JSON.
	describe func() any
	// bytes copies record.Bytes, so that describe can read it while mu is held.
	bytes atomic.Int64

	mu sync.Mutex
	// made is set if the folder exists. record is nil unless the session is paused.
	made   bool
	record *record
}

// NewEntry returns the entry of a session that has never been paused.
func (s *Store) NewEntry(id string, describe func() any) *Entry {
	return &Entry{store: s, dir: filepath.Join(s.Dir, id), describe: describe}
}

func (e *Entry) make() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.made {
		return nil
	}
	err := cmp.Or(os.MkdirAll(e.dir, 0o700), flush.Path(e.store.Dir), flush.Path(filepath.Dir(e.store.Dir)))
	e.made = err == nil
	return err
}

// KeepPackage stores the session's package with it for the rest of its life, so that the next pool need not serve that package.
func (e *Entry) KeepPackage(ctx context.Context, version checkpoint.Version) error {
	if err := e.make(); err != nil || (checkpoint.Saved{Dir: e.dir}).PackageDir() != "" {
		return err
	}
	e.store.linking.Lock()
	defer e.store.linking.Unlock()
	siblings, _ := sessionsIn(e.store.Dir) // without them, files are copied instead of linked
	return checkpoint.KeepPackage(ctx, e.dir, e.dir, version, siblings)
}

// Save stores what capture writes into an empty folder. It syncs the capture before it writes the record. On an error it stores nothing.
func (e *Entry) Save(from checkpoint.Source, withinQuota bool, capture func(dir string) error) (err error) {
	if err := e.make(); err != nil {
		return err
	}
	dir, err := os.MkdirTemp(e.dir, "capture-")
	if err != nil {
		return err
	}
	r := &record{Capture: filepath.Base(dir), Request: from.Request, Fit: from.Fit}
	defer func() {
		if err != nil {
			_, _ = os.Remove(filepath.Join(e.dir, recordFile)), digest.RemoveAll(dir)
		}
	}()
	if err := capture(dir); err != nil {
		return err
	}
	if r.Checksum, r.Bytes, err = checksum(dir); err != nil {
		return err
	}
	if err := e.store.count(r.Bytes, withinQuota, true); err != nil {
		return err
	}
	err = cmp.Or(flush.Files(dir), flush.Path(dir))
	e.mu.Lock()
	defer e.mu.Unlock()
	e.bytes.Store(r.Bytes)
	if e.record = r; err == nil {
		err = e.writeRecord()
	}
	if err != nil {
		e.forget()
	}
	return err
}

// Update writes the session's description again, if it is paused.
func (e *Entry) Update() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.record == nil {
		return nil
	}
	return e.writeRecord()
}

func (e *Entry) writeRecord() error {
	e.record.Pool, e.record.IdleTimeout = e.store.Pool, e.store.IdleTimeout
	e.record.Session, _ = json.Marshal(e.describe()) // plain data cannot fail
	text, _ := json.Marshal(e.record)
	path := filepath.Join(e.dir, recordFile)
	if err := cmp.Or(os.WriteFile(path+".new", text, 0o600), flush.Path(path+".new")); err != nil {
		return err
	}
	return cmp.Or(os.Rename(path+".new", path), flush.Path(e.dir))
}

// Bytes returns the disk that the session takes while it is paused.
func (e *Entry) Bytes() int64 { return e.bytes.Load() }

// Capture returns the folder that a paused session's VM is in.
func (e *Entry) Capture() string { return filepath.Join(e.dir, e.record.Capture) }

// Verify reads the capture, and returns [ErrDamaged] unless it is as it was saved.
func (e *Entry) Verify() error {
	sum, _, err := checksum(e.Capture())
	switch {
	case vm.IsHostFault(err):
		return err
	case err != nil:
		return fmt.Errorf("%w: %w", ErrDamaged, err)
	case sum != e.record.Checksum:
		return ErrDamaged
	}
	return nil
}

// Discard deletes the capture. Call it before the resumed VM gets a request: a later pool
// that found the capture would roll back what the client has seen.
func (e *Entry) Discard() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.record == nil {
		return nil
	}
	if err := cmp.Or(os.Remove(filepath.Join(e.dir, recordFile)), flush.Path(e.dir)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	capture := e.Capture()
	e.store.removing.Go(func() { _ = digest.RemoveAll(capture) }) // leftovers are removed with the session
	e.forget()
	return nil
}

// forget drops the record and its quota use. The caller holds mu.
func (e *Entry) forget() {
	if e.record != nil {
		_ = e.store.count(-e.record.Bytes, false, true)
		e.record = nil
		e.bytes.Store(0)
	}
}

// Remove deletes all that the session has on disk.
func (e *Entry) Remove() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if !e.made {
		return nil
	}
	e.forget()
	e.made = false
	return removeSession(e.dir)
}

// removeSession deletes the record first, so that an interrupted removal leaves nothing that looks paused.
func removeSession(dir string) error {
	_ = os.Remove(filepath.Join(dir, recordFile))
	return digest.RemoveAll(dir)
}
