//go:build linux

package vm

import (
	"bytes"
	"encoding/binary"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/openenvvm/openenvvm/internal/host/memory"
	"github.com/openenvvm/openenvvm/internal/store/cache"
	"github.com/openenvvm/openenvvm/internal/vm/vmm"
)

// sharingRig has a capture that has changed 32 MiB, over a snapshot with 8 MiB more.
type sharingRig struct {
	t       *testing.T
	factory *Factory
	dir     string
	// charged and room are in MiB.
	charged, room int64
}

func (r *sharingRig) check(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

func newSharingRig(t *testing.T) *sharingRig {
	r := &sharingRig{t: t, dir: t.TempDir(), room: 1000}
	if memory.IsOnTmpfs(r.dir) {
		t.Skip("on tmpfs a merged file takes the guest's whole size")
	}
	t.Setenv(cache.Variable, t.TempDir())
	work, err := NewDir()
	r.check(err)
	t.Cleanup(func() { _ = work.Remove() })
	r.factory = &Factory{config: Config{VMM: onKVM{}}, work: work}
	var pages []byte
	for mib := range int64(32) {
		pages, _ = binary.Append(pages, binary.LittleEndian, [2]int64{(8 + mib) << 20, 1 << 20})
		pages = append(pages, bytes.Repeat([]byte{'c'}, 1<<20)...)
	}
	base := filepath.Join(r.dir, vmm.MemoryFile)
	r.check(errors.Join(
		os.WriteFile(base, bytes.Repeat([]byte{'b'}, 8<<20), 0o600), os.Truncate(base, 64<<20),
		os.WriteFile(filepath.Join(r.dir, pagesFile), pages, 0o600), savedGuest{}.write(r.dir),
	))
	return r
}

var errNoRoom = errors.New("there is no room")

func (r *sharingRig) charge(bytes int64) (func(), error) {
	if bytes>>20 > r.room {
		return nil, errNoRoom
	}
	r.charged += bytes >> 20
	return func() { r.charged -= bytes >> 20 }, nil
}

// start returns clones that have no VMM, and the MiB that each copies.
func (r *sharingRig) start(count int) (clones []*VM, copied int64) {
	r.t.Helper()
	copied, done, err := r.factory.Share(r.t.Context(), r.dir, count, r.charge)
	r.check(err)
	defer done()
	for range count {
		clones = append(clones, r.cloneOf(r.dir))
	}
	return clones, copied >> 20
}

func (r *sharingRig) cloneOf(dir string) *VM {
	v := r.factory.newVM(savedGuest{})
	v.joinFamilies(dir)
	r.t.Cleanup(func() { _ = v.Close() })
	return v
}

func TestPagesAreSharedOnceThatIsCheaper(t *testing.T) {
	r := newSharingRig(t)
	// Each saves 16 MiB, and the file takes 40.
	for i, want := range [][2]int64{{32, 0}, {32, 0}, {0, 40}, {0, 40}} {
		if clones, copied := r.start(1); [2]int64{copied, r.charged} != want || (clones[0].merged == "") != (copied > 0) {
			t.Errorf("clone %d copies %d MiB, with %d charged, want %v", i+1, copied, r.charged, want)
		}
	}
}

func TestAMergedFileGoesWithItsLastUser(t *testing.T) {
	r := newSharingRig(t)
	children, _ := r.start(3)
	path, later := filepath.Join(children[0].memoryDir(r.dir), vmm.MemoryFile), t.TempDir()
	r.check(errors.Join(os.RemoveAll(r.dir), os.Link(path, filepath.Join(later, vmm.MemoryFile)), os.WriteFile(filepath.Join(later, pagesFile), nil, 0o600)))
	grandchild := r.cloneOf(later)
	for _, child := range children {
		r.check(child.Close())
	}
	whole, err := os.ReadFile(path)
	r.check(err)
	if string(whole[8<<20-1:][:2])+string(whole[40<<20-1:][:2]) != "bcc\x00" || len(whole) != 64<<20 || r.charged != 40 || SharedBytes() != 40<<20 {
		t.Errorf("the file has %d bytes, and %d MiB are charged", len(whole), r.charged)
	}
	r.check(grandchild.Close())
	if _, err := os.Stat(path); err == nil || r.charged != 0 || len(families.all) != 0 {
		t.Errorf("the last VM left the file (%v), %d MiB charged and %d families", err, r.charged, len(families.all))
	}
}

func TestWithNoRoomForAMergedFileOnlyASingleCloneCopies(t *testing.T) {
	r := newSharingRig(t)
	r.room = 39
	if _, _, err := r.factory.Share(t.Context(), r.dir, 3, r.charge); !errors.Is(err, errNoRoom) || len(families.all) != 0 {
		t.Errorf("three clones got %v, and left %d families", err, len(families.all))
	}
	r.start(2)
	if _, copied := r.start(1); copied != 32 || r.charged != 0 {
		t.Errorf("a third clone copies %d MiB, with %d charged", copied, r.charged)
	}
}
