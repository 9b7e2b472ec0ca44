package docker

import (
	"context"
	"hash/crc32"
	"io/fs"
	"path"
	"path/filepath"
	"strings"
	"time"

	"github.com/moby/buildkit/util/staticfs"
	"github.com/tonistiigi/fsutil"
	fstypes "github.com/tonistiigi/fsutil/types"
)

func contextFiles(b Build) (fsutil.FS, error) {
	if b.Context == "" {
		return memoryFiles(b.Files), nil
	}
	files, err := fsutil.NewFS(b.Context)
	if err != nil {
		return nil, err
	}
	files, err = fsutil.NewFilterFS(files, &fsutil.FilterOpt{
		ExcludePatterns: b.Exclude,
		// COPY gives files to root, as the docker client arranges.
		Map: func(_ string, stat *fstypes.Stat) fsutil.MapResult {
			stat.Uid, stat.Gid = 0, 0
			return fsutil.MapResultKeep
		},
	})
	if err != nil || len(b.Files) == 0 {
		return files, err
	}
	return staticfs.NewMergeFS(files, memoryFiles(b.Files)), nil
}

func memoryFiles(contents map[string][]byte) fsutil.FS {
	files := staticfs.NewFS()
	for name, data := range contents {
		// The engine takes a file whose size and time are unchanged to be unchanged.
		files.Add(name, &fstypes.Stat{Mode: 0o644, ModTime: int64(crc32.ChecksumIEEE(data)>>1) * int64(time.Second)}, data)
	}
	return flatFiles{files}
}

// flatFiles mends staticfs, which takes every name that starts with a target to lie below it.
type flatFiles struct{ fsutil.FS }

func (f flatFiles) Walk(ctx context.Context, target string, visit fs.WalkDirFunc) error {
	target = strings.TrimPrefix(path.Clean("/"+filepath.ToSlash(target)), "/")
	return f.FS.Walk(ctx, "", func(name string, entry fs.DirEntry, err error) error {
		if target != "" && name != target {
			return nil
		}
		return visit(name, entry, err)
	})
}
