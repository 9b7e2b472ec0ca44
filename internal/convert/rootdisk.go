package convert

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/convert/oci"
	"github.com/openenvvm/openenvvm/internal/docker"
	"github.com/openenvvm/openenvvm/internal/rootfs"
	"github.com/openenvvm/openenvvm/internal/store/cache"
	"github.com/openenvvm/openenvvm/internal/store/digest"
	"github.com/openenvvm/openenvvm/internal/text/terminal"
)

// addRootDisk writes the image, with its Python files compiled, into the draft.
func (c *conversion) addRootDisk(ctx context.Context, image *docker.Image) error {
	script := slices.Concat(bytecodeScript, listingScript)
	if c.NoBytecode {
		script = nil
	}
	method := cache.Key(rootfs.Revision, script)
	c.meta.RootfsKey = method + cache.Key(image.Layers)
	old := c.previousPackage(method)
	if old != nil && c.reuseRootDisk(ctx, old) {
		c.Progress.Stage("Keeping the root disk, as the image's files are unchanged")
		return nil
	}

	contents, err := c.writeRootDisk(ctx, image, old)
	if err != nil {
		return err
	}
	if err := checkPrograms(image, contents); err != nil {
		return err
	}
	c.meta.PythonLibs = contents.PythonLibs
	if c.bytecodeFailure != nil && len(contents.PythonLibs) > 0 {
		c.meta.RootfsKey = "" // so that the next convert tries again
		c.Log.Warnf("The first boot will take about twice as long, and each VM will copy what it compiles, as bytecode could not be compiled: %v", c.bytecodeFailure)
	}
	for _, name := range contents.DotEnvs {
		c.Log.Warnf("The package holds %s. If it has secrets, list it in .dockerignore and give it to run with --env-file", name)
	}
	return nil
}

// writeRootDisk takes the quickest way that the image allows. The old package may be nil.
func (c *conversion) writeRootDisk(ctx context.Context, image *docker.Image, old *bundle.Bundle) (rootfs.Contents, error) {
	if c.stored != nil {
		return c.writeFromLayers(ctx, image)
	}
	if old != nil && len(old.Metadata.PythonLibs) > 0 && !c.NoBytecode && !image.HasTriggers {
		c.Progress.Stage("Updating the root disk with the files that have changed")
		contents, err := c.patchRootDisk(ctx, image, old)
		if err == nil || ctx.Err() != nil {
			return contents, context.Cause(ctx)
		}
		c.Progress.Detail(fmt.Sprintf("The whole disk must be written: %.200s", terminal.OneLine(err.Error())))
	}
	return c.writeFromEngine(ctx, image)
}

// checkPrograms is needed because BuildKit gives an image the platform that was asked for, whatever its base is for.
func checkPrograms(image *docker.Image, contents rootfs.Contents) error {
	if len(contents.Programs) > 0 && contents.Programs[image.Arch] == 0 {
		return fmt.Errorf("the image says that it is for %s, but all its programs are for %s; use a base image for linux/%[1]s, or see --platform",
			image.Arch, strings.Join(slices.Sorted(maps.Keys(contents.Programs)), " and "))
	}
	return nil
}

// writeFromLayers needs no engine. It writes the disk a second time if a VM can compile bytecode from the first.
func (c *conversion) writeFromLayers(ctx context.Context, _ *docker.Image) (contents rootfs.Contents, err error) {
	c.Progress.Stage("Reading the image's layers")
	layers, err := c.stored.OpenLayers()
	if err != nil {
		return contents, fmt.Errorf("cannot convert %s: %w", c.source, err)
	}
	c.Progress.Stage("Writing the root disk")
	disk := c.draft.Path(bundle.RootfsFile)
	if contents, err = rootfs.WriteRoot(ctx, disk, layers); err != nil {
		return contents, fmt.Errorf("writing the root disk: %w", err)
	}
	if c.NoBytecode || len(contents.PythonLibs) == 0 {
		return contents, nil
	}

	c.Progress.Stage("Compiling Python bytecode in a VM")
	bytecode, err := c.compileInVM(ctx)
	c.bytecodeFailure = err
	if err != nil {
		return contents, context.Cause(ctx)
	}
	c.Progress.Stage("Adding the bytecode to the root disk")
	if contents, err = rootfs.WriteRoot(ctx, disk, append(layers, bytecode)); err != nil {
		return contents, fmt.Errorf("writing the root disk: %w", err)
	}
	return contents, nil
}

func (c *conversion) writeFromEngine(ctx context.Context, image *docker.Image) (contents rootfs.Contents, err error) {
	var compiled *docker.Image
	if !c.NoBytecode {
		c.Progress.Stage("Compiling Python bytecode")
		if compiled, err = c.compileInEngine(ctx, image); err != nil {
			return contents, fmt.Errorf("compiling bytecode: %w", err)
		}
	}
	c.Progress.Stage("Writing the root disk")
	if contents, err = c.copyFromEngine(ctx, image, compiled); err != nil {
		return contents, fmt.Errorf("writing the root disk: %w", err)
	}
	return contents, nil
}

// copyFromEngine takes the quick way if the bytecode step has listed what that loses.
func (c *conversion) copyFromEngine(ctx context.Context, image, compiled *docker.Image) (contents rootfs.Contents, err error) {
	disk := c.draft.Path(bundle.RootfsFile)
	if compiled != nil && !image.HasTriggers {
		var listing rootfs.Listing
		err := c.engine.Export(ctx, compiled, listingFile, listing.Read, func(files io.Reader) (err error) {
			contents, err = rootfs.WriteExported(disk, files, listing, bytecodeLeftovers)
			return err
		})
		return contents, err
	}

	c.Progress.Detail("Reading the image's layers")
	saved, err := oci.Save(ctx, c.engine, cmp.Or(compiled, image), c.draft.TempDir())
	if err != nil {
		return contents, err
	}
	defer saved.Close()
	layers, err := saved.OpenLayers()
	if err != nil {
		return contents, err
	}
	for i := len(image.Layers); i < len(layers); i++ {
		layers[i].Keep = isBytecode
	}
	contents, err = rootfs.WriteRoot(ctx, disk, layers)
	if contents.AttributeTool != "" {
		c.Log.Warnf("The image has %s, but the engine leaves ACLs and extended attributes out of the layers that it built. "+
			"A file that had an ACL gives its group all that the ACL gave anyone. To keep them, convert with bytecode, from an image that has Python 3.7 or later and no ONBUILD",
			contents.AttributeTool)
	}
	return contents, err
}

// reuseRootDisk takes the disk of the package being replaced, if it was made
// from the same layers and is intact.
func (c *conversion) reuseRootDisk(ctx context.Context, old *bundle.Bundle) bool {
	if old.Metadata.RootfsKey != c.meta.RootfsKey || old.Verify(ctx) != nil {
		return false
	}
	if digest.Link(old.Path(bundle.RootfsFile), c.draft.Path(bundle.RootfsFile)) != nil {
		return false
	}
	c.meta.PythonLibs = old.Metadata.PythonLibs
	c.meta.Files = map[string]bundle.File{bundle.RootfsFile: old.Metadata.Files[bundle.RootfsFile]}
	return true
}
