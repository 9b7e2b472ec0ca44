package convert

import (
	"cmp"
	"context"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"path"
	"strings"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/docker"
	"github.com/openenvvm/openenvvm/internal/guest/agent"
	"github.com/openenvvm/openenvvm/internal/rootfs"
	"github.com/openenvvm/openenvvm/internal/store/cache"
)

//go:embed changes.py
var changesScript []byte

// The step's files are in changesDir, and it shares the cache mount of bytecodeDockerfile.
const changesDir, changesFile = "/run/openenvvm-changes", changesDir + "/changes.tar"

const changesDockerfile = `FROM %s
USER 0
RUN --mount=type=cache,id=%s,target=/run/openenvvm-bytecode \
    --mount=type=bind,source=bytecode.py,target=%[3]s/bytecode.py \
    --mount=type=bind,source=listing.py,target=%[3]s/listing.py \
    --mount=type=bind,source=changes.py,target=%[3]s/changes.py \
    --mount=type=bind,source=stamps,target=%[3]s/stamps \
    %s
`

// stepFiles are what the step or its engine adds to the image's files.
var stepFiles = []string{changesDir, "/run/openenvvm-bytecode", "/run/.containerenv"}

// previousPackage returns the one whose root disk may be reused, if that was written in the way that method names.
func (c *conversion) previousPackage(method string) *bundle.Bundle {
	old, err := bundle.Open(cmp.Or(c.Previous, c.draft.Output()))
	if err != nil || !strings.HasPrefix(old.Metadata.RootfsKey, method) {
		return nil
	}
	return old
}

// patchRootDisk writes the disk as a copy of the old package's, with only the files that have changed
// read from the engine and compiled. That is enough for most edits. An error says why it was not.
func (c *conversion) patchRootDisk(ctx context.Context, image *docker.Image, old *bundle.Bundle) (contents rootfs.Contents, err error) {
	files, err := old.OpenVerified(ctx)
	if err != nil {
		return contents, err
	}
	for _, file := range files {
		defer file.Close()
	}
	earlier, err := rootfs.ReadEarlier(files[bundle.RootfsFile])
	if err != nil {
		return contents, err
	}
	compiled := map[string]bool{}
	for _, name := range earlier.Unlisted() {
		if isBytecode(name) {
			compiled[name] = true
		}
	}
	changes, err := c.findChanges(ctx, image, earlier.Stamps(compiled, stepFiles))
	if err != nil {
		return contents, err
	}
	var misfit error
	err = c.engine.ReadFile(ctx, changes, changesFile, func(from io.Reader) error {
		patched, err := earlier.WritePatched(c.draft.Path(bundle.RootfsFile), from)
		misfit = cmp.Or(err, checkRecompiled(compiled, patched))
		return nil
	})
	if err = cmp.Or(err, misfit); err != nil {
		return contents, err
	}
	return earlier.Contents(), nil
}

// findChanges returns an image that has changesFile.
func (c *conversion) findChanges(ctx context.Context, base *docker.Image, stamps []byte) (*docker.Image, error) {
	tag, command := c.tag(), execForm("/bin/sh", "-c", findPython+`exec "$p" -I -S -B `+changesDir+"/changes.py "+changesFile)
	changes, err := c.engine.Build(ctx, docker.Build{
		Dockerfile: fmt.Appendf(nil, changesDockerfile, tag, cache.Key(tag), changesDir, command),
		Files:      map[string][]byte{"bytecode.py": bytecodeScript, "listing.py": listingScript, "changes.py": changesScript, "stamps": stamps},
		Tag:        tag + "-changes",
		Network:    "none",
		Platform:   "linux/" + c.meta.Arch,
		Progress:   docker.Silent{},
	})
	var failed *docker.BuildError
	if errors.As(err, &failed) {
		return nil, errors.New(cmp.Or(strings.TrimSpace(failed.Output), failed.Message))
	} else if err == nil && !changes.Extends(base) {
		return nil, errors.New("the engine built on another image")
	}
	return changes, err
}

// checkRecompiled refuses to keep the old bytecode of a source that has changed and no longer compiles.
func checkRecompiled(compiled, patched map[string]bool) error {
	for name := range compiled {
		if source := sourceOf(name); patched[source] && !patched[name] {
			return fmt.Errorf("%q did not compile", source)
		}
	}
	return nil
}

// sourceOf returns the file that some bytecode was compiled from, or nothing for a folder.
func sourceOf(bytecode string) string {
	if _, aside, found := strings.Cut(bytecode, "/"+agent.BytecodeDir+"/"); found {
		bytecode = "/" + aside
	}
	tagged, isFile := strings.CutSuffix(path.Base(bytecode), ".pyc")
	if !isFile {
		return ""
	}
	return path.Join(path.Dir(path.Dir(bytecode)), strings.TrimSuffix(tagged, path.Ext(tagged))+".py")
}
