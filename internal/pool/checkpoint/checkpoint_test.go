//go:build linux

package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/store/cache"
	"github.com/openenvvm/openenvvm/internal/store/snapshot"
	"github.com/openenvvm/openenvvm/internal/vm"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func packageAt(dir string, rootfsSize int64) *bundle.Bundle {
	return &bundle.Bundle{Dir: dir, Metadata: bundle.Metadata{Files: map[string]bundle.File{bundle.RootfsFile: {Size: rootfsSize}}}}
}

func storeOf(pkg *bundle.Bundle) *Store {
	return NewStore(pkg, vm.Compatibility{"the package": cache.Key(pkg.Metadata.Files, pkg.Machine)}, 1<<20, "")
}

func writePages(dir string) error {
	return os.WriteFile(filepath.Join(dir, "pages"), []byte("changed"), 0o600)
}

func readPages(dir string) error {
	_, err := os.ReadFile(filepath.Join(dir, "pages"))
	return err
}

func TestCheckpointsFollowThePackagesContents(t *testing.T) {
	t.Setenv(cache.Variable, t.TempDir())
	saved, err := storeOf(packageAt("/here", 1)).Add("session", "before the boss", writePages)
	check(t, err)

	moved := storeOf(packageAt("/there", 1))
	if all := moved.List(); len(all) != 1 || all[0] != saved || saved.Label != "before the boss" {
		t.Errorf("the moved package has %+v, want %+v", all, saved)
	}
	check(t, moved.Use(saved.ID, readPages))

	other := storeOf(packageAt("/elsewhere", 2))
	if err := other.Delete(t.Context(), saved.ID); !errors.Is(err, ErrUnknown) || len(other.List()) != 0 {
		t.Errorf("another package could see it, or deleting gave %v", err)
	}
	replaced := storeOf(packageAt("/here", 2))
	if err := replaced.Use(saved.ID, readPages); !errors.Is(err, ErrUnfit) || len(replaced.List()) != 1 {
		t.Errorf("the package that replaced it lists %+v, and resuming gave %v", replaced.List(), err)
	}
	check(t, replaced.Delete(t.Context(), saved.ID))
}

func TestCheckpointsOfTheFirstReleaseAreFound(t *testing.T) {
	t.Setenv(cache.Variable, t.TempDir())
	pkg, id := packageAt("/here", 1), strings.Repeat("a", 26)
	dir, err := cache.Dir(filepath.Join("checkpoints", cache.Key(pkg.Dir), id))
	check(t, err)
	text := fmt.Appendf(nil, `{"Session":"old","Created":"2026-01-02T03:04:05Z","Fit":{"the package":%q}}`, cache.Key(pkg.Metadata.Files, pkg.Machine))
	check(t, errors.Join(os.WriteFile(filepath.Join(dir, "checkpoint.json"), text, 0o600), writePages(dir), snapshot.Seal(dir)))

	for _, path := range []string{"/here", "/there"} {
		store := storeOf(packageAt(path, 1))
		if all := store.List(); len(all) != 1 || all[0].ID != id || all[0].Session != "old" || all[0].Unfit != "" {
			t.Errorf("at %s the list is %+v", path, all)
		}
		check(t, store.Use(id, readPages))
	}
}

func TestPruningSparesACheckpointThatIsBeingRestored(t *testing.T) {
	t.Setenv(cache.Variable, t.TempDir())
	store := storeOf(packageAt("/here", 1))
	saved, err := store.Add("session", "kept", writePages)
	check(t, err)
	check(t, store.Use(saved.ID, func(dir string) error {
		if entry := Entries()[0]; !entry.InUse || entry.Label != "kept" || entry.Remove() == nil {
			t.Errorf("%+v was removed, or not shown as in use", entry)
		}
		return readPages(dir)
	}))
	check(t, Entries()[0].Remove())
	if err := store.Use(saved.ID, readPages); !errors.Is(err, ErrUnknown) {
		t.Errorf("a pruned checkpoint gave %v", err)
	}
}

func TestDeleteWaitsForARestore(t *testing.T) {
	t.Setenv(cache.Variable, t.TempDir())
	synctest.Test(t, func(t *testing.T) {
		store := storeOf(packageAt("/here", 1))
		saved, err := store.Add("session", "", writePages)
		check(t, err)
		deleted := make(chan error)
		check(t, store.Use(saved.ID, func(dir string) error {
			go func() { deleted <- store.Delete(t.Context(), saved.ID) }()
			impatient, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			if err := store.Delete(impatient, saved.ID); !errors.Is(err, context.DeadlineExceeded) {
				t.Errorf("a delete during the restore gave %v", err)
			}
			return readPages(dir)
		}))
		check(t, <-deleted)
		if len(store.List()) != 0 {
			t.Errorf("%+v is left", store.List())
		}
	})
}

func TestQuotaAndDamage(t *testing.T) {
	t.Setenv(cache.Variable, t.TempDir())
	store := storeOf(packageAt("/here", 1))
	_, err := store.Add("session", "", func(dir string) error {
		return os.WriteFile(filepath.Join(dir, "pages"), []byte(strings.Repeat("x", 2<<20)), 0o600)
	})
	if !errors.Is(err, ErrQuota) || len(store.List()) != 0 {
		t.Errorf("a checkpoint over the quota gave %v, and left %+v", err, store.List())
	}
	saved, err := store.Add("session", "", writePages)
	check(t, err)
	check(t, os.Remove(filepath.Join(allDirs()[0], "pages")))
	if err := store.Use(saved.ID, func(string) error { return nil }); !errors.Is(err, ErrUnfit) {
		t.Errorf("a checkpoint with no pages gave %v", err)
	}
}

func TestCountSeesAnotherUsersCheckpoints(t *testing.T) {
	root := t.TempDir()
	t.Setenv(cache.Variable, root)
	pkg := packageAt("/here", 1)
	for range 2 {
		_, err := storeOf(pkg).Add("session", "", writePages)
		check(t, err)
	}
	if own, unrelated := Count(pkg), Count(packageAt("/here", 2)); own != 2 || unrelated != 0 {
		t.Errorf("counted %d and %d, want 2 and 0", own, unrelated)
	}

	// All that a user can see of another's cache is the notice.
	own := filepath.Join(root, fmt.Sprint("uid", os.Geteuid()))
	notice, err := os.Stat(own + "." + censusNotice)
	check(t, err)
	check(t, errors.Join(os.RemoveAll(own), os.Rename(own+"."+censusNotice, filepath.Join(root, "uid99999."+censusNotice))))
	if count := Count(pkg); count != 2 || notice.Mode().Perm() != 0o644 {
		t.Errorf("counted %d from a notice of mode %v", count, notice.Mode())
	}
}
