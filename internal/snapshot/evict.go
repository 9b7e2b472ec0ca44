//go:build linux

package snapshot

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/docker/go-units"
	"golang.org/x/sys/unix"
)

// LimitVariable names the environment variable that bounds the snapshots' size on disk.
const LimitVariable = "OPENENVVM_CACHE_LIMIT"

const (
	defaultLimit = "20GiB"
	draftPrefix  = "draft-"
)

func sizeLimit() (int64, error) {
	limit, err := units.RAMInBytes(cmp.Or(os.Getenv(LimitVariable), defaultLimit))
	if err != nil {
		return 0, fmt.Errorf("%s: %w; write a size such as %s", LimitVariable, err, defaultLimit)
	}
	return limit, nil
}

// evict removes snapshots that are not in use, oldest first, until the rest fit limit.
func evict(root string, limit int64) {
	type entry struct {
		dir  string
		used time.Time
		size int64
	}
	var snapshots []entry
	var total int64
	children, _ := os.ReadDir(root)
	for _, child := range children {
		if info, err := child.Info(); err == nil && child.IsDir() && !strings.HasPrefix(child.Name(), draftPrefix) {
			dir := filepath.Join(root, child.Name())
			snapshots = append(snapshots, entry{dir, info.ModTime(), diskUse(dir)})
			total += snapshots[len(snapshots)-1].size
		}
	}
	slices.SortFunc(snapshots, func(a, b entry) int { return a.used.Compare(b.used) })
	for _, s := range snapshots {
		if total > limit && removeUnused(s.dir) == nil {
			total -= s.size
		}
	}
}

func diskUse(dir string) (size int64) {
	files, _ := os.ReadDir(dir)
	for _, file := range files {
		if info, err := file.Info(); err == nil {
			size += info.Sys().(*syscall.Stat_t).Blocks * 512
		}
	}
	return size
}

func removeUnused(dir string) error {
	held, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer held.Close()
	if err := unix.Flock(int(held.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		return fmt.Errorf("the snapshot %s is in use: %w", dir, err)
	}
	return os.RemoveAll(dir)
}
