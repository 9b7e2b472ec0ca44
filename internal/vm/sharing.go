//go:build linux

package vm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/openenvvm/openenvvm/internal/host/memory"
	"github.com/openenvvm/openenvvm/internal/store/workdir"
	"github.com/openenvvm/openenvvm/internal/vm/vmm"
)

// A VMM maps a single memory file. To let a capture's clones share its changed pages, they are merged with its memory file into a
// new file. Each VM and each later capture hard-links that file, so it is freed with the last of them.

// rewrittenBytes estimates how much of the changed pages each clone writes again, and so copies even if they are shared.
const rewrittenBytes = 16 << 20

// family is the clones of one capture, and any later VMs that map the same merged file.
type family struct {
	key string
	// merging is held while deciding whether to merge, and during the merge.
	merging sync.Mutex
	// The families lock guards these. members includes clones that are about to start.
	members int
	merged  *mergedFile
}

type mergedFile struct {
	folder *workdir.Dir
	info   fs.FileInfo
	bytes  int64
	// release returns the memory that was reserved for the file.
	release func()
}

// families has every family with members, by key. It is global because several factories may restore one checkpoint.
var families = struct {
	sync.Mutex
	all map[string]*family
}{all: map[string]*family{}}

// familyKey includes the modification time, since a later capture may reuse the folder.
func familyKey(dir string, pages fs.FileInfo) string {
	return fmt.Sprint(dir, " ", pages.ModTime().UnixNano())
}

// Charge reserves memory until release is called.
type Charge func(bytes int64) (release func(), err error)

// Share prepares to restore the given number of clones of the capture in dir. Call done once they are restored. If one merged file
// takes less memory than the new and running clones would copy, Share writes that file. It returns the bytes that each clone will copy.
// The file's pages stay charged while any VM maps them, since the host counts page cache as free.
func (f *Factory) Share(ctx context.Context, dir string, clones int, charge Charge) (copied int64, done func(), err error) {
	pages, err := os.Stat(filepath.Join(dir, pagesFile))
	if err != nil {
		return 0, nil, err
	}
	kin := joinFamily(familyKey(dir, pages), clones)
	done = sync.OnceFunc(func() { kin.leave(clones) })
	kin.merging.Lock()
	defer kin.merging.Unlock()
	families.Lock()
	merged, saving := kin.merged, int64(kin.members)*(pages.Size()-rewrittenBytes)
	families.Unlock()
	if merged == nil && saving > pages.Size() {
		merged, err = f.merge(ctx, dir, saving, func(bytes int64) (func(), error) {
			release, err := charge(bytes)
			if err != nil && int64(clones)*pages.Size() < bytes {
				err = errBetterCopied
			}
			return release, err
		})
		families.Lock()
		kin.merged = merged
		families.Unlock()
	}
	switch {
	case merged != nil:
		return 0, done, nil
	case err == nil, errors.Is(err, errBetterCopied), errors.Is(err, unix.ENOSPC), errors.Is(err, unix.EDQUOT):
		return pages.Size(), done, nil
	}
	done()
	return 0, nil, err
}

var errBetterCopied = errors.New("a merged file would cost more than it saves")

// merge writes the whole memory of the capture in dir as one file, if that takes fewer bytes than it saves.
func (f *Factory) merge(ctx context.Context, dir string, saving int64, charge Charge) (_ *mergedFile, err error) {
	saved, err := readGuest(dir)
	if err != nil {
		return nil, err
	}
	base, err := openMemory(dir)
	if err != nil {
		return nil, err
	}
	defer base.Close()
	pages, err := os.Open(filepath.Join(dir, pagesFile))
	if err != nil {
		return nil, err
	}
	defer pages.Close()
	whole, err := memory.Merge(base, pages)
	if err != nil {
		return nil, err
	}
	parts, err := whole.InUse(saved.Layout)
	if err != nil {
		return nil, err
	}
	m, inMemory := &mergedFile{bytes: parts.Size()}, memory.IsOnTmpfs(dir)
	if inMemory {
		m.bytes = whole.Size
	}
	if m.bytes >= saving {
		return nil, errBetterCopied
	}
	// Leave plenty of disk free, so that the file never causes an episode to be ended.
	if err := f.checkRoom(5*DiskReserve + m.bytes); err != nil {
		return nil, err
	}
	release, err := charge(m.bytes)
	if err != nil {
		return nil, err
	}
	m.release = sync.OnceFunc(release)
	err = m.create(f.config.VMM.Jail(), func(file *os.File) error {
		if inMemory {
			defer m.release() // the host already counts tmpfs pages as used
			if err := unix.Fallocate(int(file.Fd()), 0, 0, whole.Size); err != nil {
				return err
			}
		}
		return whole.Write(ctx, file, parts)
	})
	if err != nil {
		m.remove()
		return nil, fmt.Errorf("merging the episode's pages into one file: %w", err)
	}
	return m, nil
}

func (m *mergedFile) create(jail vmm.Jail, fill func(*os.File) error) (err error) {
	if m.folder, err = NewDir(); err != nil {
		return err
	}
	file, err := os.OpenFile(filepath.Join(m.folder.Path, vmm.MemoryFile), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	if err = cmp.Or(fill(file), file.Close()); err == nil && jail.OwnUser {
		err = share(file.Name(), jail.OpensMemoryForWriting)
	}
	if err == nil {
		m.info, err = os.Stat(file.Name())
	}
	return err
}

func (m *mergedFile) remove() {
	if m.folder != nil {
		_ = m.folder.Remove() // the next start sweeps what is left
	}
	m.release()
}

func joinFamily(key string, members int) *family {
	families.Lock()
	defer families.Unlock()
	f := cmp.Or(families.all[key], &family{key: key})
	f.members += members
	families.all[key] = f
	return f
}

func (f *family) leave(members int) {
	families.Lock()
	f.members -= members
	isOver := f.members == 0
	if isOver {
		delete(families.all, f.key)
	}
	families.Unlock()
	if isOver && f.merged != nil {
		f.merged.remove()
	}
}

// joinFamilies registers the VM as a clone of the capture in dir, until it is closed.
func (v *VM) joinFamilies(dir string) {
	pages, err := os.Stat(filepath.Join(dir, pagesFile))
	if err != nil {
		return // a snapshot has no pages file, and a capture's restore reports the error
	}
	base, _ := os.Stat(filepath.Join(dir, vmm.MemoryFile)) // the restore reports any error
	own := joinFamily(familyKey(dir, pages), 1)
	families.Lock()
	defer families.Unlock()
	v.families = []*family{own}
	if own.merged != nil {
		v.merged, v.isMerged = own.merged.folder.Path, true
		return
	}
	for _, f := range families.all {
		if f.merged != nil && os.SameFile(f.merged.info, base) {
			f.members++
			v.families = append(v.families, f)
		}
	}
}

// memoryDir returns the folder of the memory file that this clone of dir maps.
func (v *VM) memoryDir(dir string) string { return cmp.Or(v.merged, dir) }

// SharedBytes returns the memory that the merged files of this process's VMs take.
func SharedBytes() (bytes int64) {
	families.Lock()
	defer families.Unlock()
	for _, f := range families.all {
		if f.merged != nil {
			bytes += f.merged.bytes
		}
	}
	return bytes
}

// HasMergedMemory reports whether the capture in dir has a merged memory file rather than a
// snapshot's. Such a file's disk space is charged to the episode.
func HasMergedMemory(dir string) bool {
	saved, _ := readGuest(dir) // a restore reports any error
	return saved.Merged
}
