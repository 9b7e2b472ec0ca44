package convert

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/docker"
	"github.com/openenvvm/openenvvm/internal/rootfs"
	"github.com/openenvvm/openenvvm/internal/store/cache"
)

// addRootDisk writes the image, with its Python files compiled, into the draft.
func (c *conversion) addRootDisk(ctx context.Context, tag string, image *docker.Image) error {
	c.meta.RootfsKey = cache.Key(rootfs.Revision, bytecodeScript, image.Layers)
	if c.reuseRootDisk(ctx) {
		c.Progress.Stage("Keeping the root disk, as the image's files are unchanged")
		return nil
	}

	c.Progress.Stage("Compiling Python bytecode")
	compiled, err := c.compileBytecode(ctx, tag)
	if err != nil {
		return fmt.Errorf("compiling bytecode: %w", err)
	}

	c.Progress.Stage("Writing the root disk")
	contents, err := c.writeRootDisk(ctx, image, compiled)
	if err != nil {
		return fmt.Errorf("writing the root disk: %w", err)
	}

	c.meta.PythonLibs = contents.PythonLibs
	if c.bytecodeFailure != nil && len(contents.PythonLibs) > 0 {
		c.meta.RootfsKey = "" // so that the next convert tries again
		c.Log.Warnf("The first boot will be slower, as bytecode could not be compiled: %v", c.bytecodeFailure)
	}
	for _, name := range contents.DotEnvs {
		c.Log.Warnf("The package holds %s. If it has secrets, list it in .dockerignore and give it to run with --env-file", name)
	}
	return nil
}

// writeRootDisk takes the quick way if the bytecode step found that nothing is lost by it.
func (c *conversion) writeRootDisk(ctx context.Context, image, compiled *docker.Image) (contents rootfs.Contents, err error) {
	disk := c.draft.Path(bundle.RootfsFile)
	if compiled != nil && !image.HasTriggers {
		exported, err := c.engine.Export(ctx, compiled.Config.ID, plainMarker, func(files io.Reader) (err error) {
			contents, err = rootfs.WriteExported(disk, files, bytecodeLeftovers)
			return err
		})
		if exported || err != nil {
			return contents, err
		}
	}

	c.Progress.Detail("Reading the image's layers, which keep their extended attributes")
	archive, err := c.engine.Save(ctx, cmp.Or(compiled, image).Config.ID, c.draft.TempDir())
	if err != nil {
		return contents, err
	}
	defer archive.Close()
	layers := make([]rootfs.Layer, archive.Layers())
	for i := range layers {
		layers[i].Open = func() (io.ReadCloser, error) { return archive.OpenLayer(i) }
		if i >= len(image.Layers) {
			layers[i].Keep = isBytecode
		}
	}
	return rootfs.WriteRoot(ctx, disk, layers)
}

// reuseRootDisk takes the disk of the package being replaced, if it was made
// from the same layers and is intact.
func (c *conversion) reuseRootDisk(ctx context.Context) bool {
	old, err := bundle.Open(c.draft.Output())
	if err != nil || old.Metadata.RootfsKey != c.meta.RootfsKey || old.Verify(ctx) != nil {
		return false
	}
	if os.Link(old.Path(bundle.RootfsFile), c.draft.Path(bundle.RootfsFile)) != nil {
		return false
	}
	c.meta.PythonLibs = old.Metadata.PythonLibs
	c.meta.Files = map[string]bundle.File{bundle.RootfsFile: old.Metadata.Files[bundle.RootfsFile]}
	return true
}
