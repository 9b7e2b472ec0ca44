//go:build linux

package commit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/docker/go-units"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/pool/tokens"
	"github.com/openenvvm/openenvvm/internal/store/diskuse"
	"github.com/openenvvm/openenvvm/internal/store/flush"
)

// atOnce limits how many layers are written at a time. Each needs a VM, and a directory tree in memory.
const atOnce = 4

// Store makes packages. It is safe for concurrent use.
type Store struct {
	quota   int64
	writing chan struct{}
	// publishing stops two packages from both taking the last of the quota.
	publishing sync.Mutex
}

// NewStore returns a store with a quota in bytes.
func NewStore(quota int64) *Store { return &Store{quota: quota, writing: make(chan struct{}, atOnce)} }

// Draft is a package that is being written. Publish makes it appear atomically.
type Draft struct {
	store *Store
	name  string
	files *bundle.Draft
}

// Begin starts a package. The caller closes the draft.
func (s *Store) Begin(name string) (*Draft, error) {
	dir, err := dirOf(name)
	if err != nil {
		return nil, err
	}
	files, err := bundle.NewDraft(dir, false)
	if err != nil {
		return nil, takenOr(name, err)
	}
	return &Draft{s, name, files}, nil
}

// takenOr returns the error of Taken if another process has just taken the name, and otherwise err.
func takenOr(name string, err error) error {
	var cause *fs.PathError
	if Locate(name) != "" {
		return Taken(name)
	} else if errors.As(err, &cause) {
		return fmt.Errorf("writing the package: %w", cause) // drop the wrapper, whose advice is for convert
	}
	return err
}

// TempDir makes a folder in the cache, which Close removes.
func (d *Draft) TempDir() (string, error) { return os.MkdirTemp(d.files.TempDir(), "saved-") }

// Close removes whatever was not published.
func (d *Draft) Close() error { return d.files.Close() }

// Export writes a layer as a tar with overlayfs whiteouts, to be stacked on the first keptDisks disks of the base. The
// output is untrusted. For a very large layer it is called again, and must write the same tar.
type Export func(ctx context.Context, keptDisks int, layer io.Writer) error

// Publish makes the package: the base plus one disk. If the base has no free slot, the new disk replaces its top
// disk. All metadata comes from the base, so the package has none of the session's settings.
func (d *Draft) Publish(ctx context.Context, base *bundle.Version, export Export) error {
	select {
	case d.store.writing <- struct{}{}:
		defer func() { <-d.store.writing }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	base, err := base.Hashed(ctx)
	if err == nil {
		err = base.Verify(ctx)
	}
	if err != nil {
		return err
	}
	kept := min(len(base.Metadata.Disks()), base.Metadata.Slots()-1)
	meta, err := d.takeBase(ctx, base, kept)
	if err != nil {
		return err
	}
	top := bundle.LayerFile(kept)
	layer := layer{path: d.files.Path(top), position: kept, quota: d.store.quota, used: quotaUsed()}
	contents, err := layer.write(ctx, export)
	if err != nil {
		return err
	}
	if meta.Files[top], err = bundle.Describe(ctx, d.files.Path(top)); err != nil {
		return err
	}
	meta.PythonLibs = slices.Compact(slices.Sorted(slices.Values(slices.Concat(meta.PythonLibs, contents.PythonLibs))))
	meta.Image.ID = "sha256:" + meta.Files[top].SHA256
	if err := flush.Files(d.files.Path("")); err != nil {
		return err
	}
	return d.moveIntoPlace(ctx, meta, base.Machine, top)
}

// takeBase puts the base's kernel and first kept disks in the draft, and returns metadata for those plus one more disk.
func (d *Draft) takeBase(ctx context.Context, base *bundle.Version, kept int) (bundle.Metadata, error) {
	names := map[string]string{bundle.KernelFile: bundle.KernelFile}
	if base.File(bundle.ModulesFile) != nil {
		names[bundle.ModulesFile] = bundle.ModulesFile
	}
	for i, disk := range base.Metadata.Disks()[:kept] {
		names[bundle.LayerFile(i)] = disk
	}
	meta := base.Metadata
	meta.EnvName, _ = tokens.Split(d.name)
	meta.InitScript, meta.Files = base.HasInitScript(), map[string]bundle.File{}
	for name, own := range names {
		meta.Files[name] = base.Metadata.Files[own]
	}
	// Clear the cache keys and layer names, so that nothing mistakes the guest's disk for an image's or a task's.
	meta.RootfsKey, meta.SourceKey, meta.TaskDigest, meta.BaseImages = "", "", "", nil
	meta.Layers = slices.Repeat([][]string{{}}, kept+1)
	if err := base.KeepFilesIn(ctx, d.files.Path(""), names, allDirs()); err != nil {
		return meta, fmt.Errorf("keeping the files of the session's package: %w", err)
	}
	return meta, nil
}

func (d *Draft) moveIntoPlace(ctx context.Context, meta bundle.Metadata, machine bundle.Machine, top string) error {
	d.store.publishing.Lock()
	defer d.store.publishing.Unlock()
	if used := quotaUsed() + diskuse.Of(d.files.Path(top), false); used > d.store.quota {
		return overQuota(used, d.store.quota)
	}
	if err := d.files.Commit(ctx, meta, machine); err != nil {
		return takenOr(d.name, err)
	}
	// Sync it: unlike a converted package, it cannot be rebuilt after a power cut.
	return cmp.Or(flush.Files(d.files.Output()), flush.Path(d.files.Output()), flush.Path(filepath.Dir(d.files.Output())))
}

func overQuota(needed, quota int64) error {
	return fmt.Errorf("%w: at least %s of %s; delete some, remove large or sparse files from the session, or raise --commit-quota",
		ErrQuota, units.BytesSize(float64(needed)), units.BytesSize(float64(quota)))
}
