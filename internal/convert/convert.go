// Package convert turns an environment into a package: it builds the
// environment's image, and writes that as a root disk beside a kernel.
package convert

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"

	"github.com/sirupsen/logrus"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/convert/dockerfile"
	"github.com/openenvvm/openenvvm/internal/convert/source"
	"github.com/openenvvm/openenvvm/internal/docker"
	"github.com/openenvvm/openenvvm/internal/openenv"
	"github.com/openenvvm/openenvvm/internal/store/cache"
)

// The size of a VM, unless the options say otherwise.
const (
	DefaultMemoryMiB = 512
	DefaultVCPUs     = 1
)

// Options says what to convert, and how.
type Options struct {
	// Source is a folder, hf:ORG/SPACE, a git URL or docker:IMAGE.
	Source string
	Output string
	// Force lets the new package replace one at Output.
	Force bool

	// Machine's zero fields take their defaults.
	Machine bundle.Machine
	// Kernel is the path of a kernel to use instead of the default.
	Kernel string

	// Dockerfile and Context, if set, replace those that would be found.
	Dockerfile, Context string
	BuildArgs           map[string]string
	Secrets             map[string][]byte
	BuildNetwork        string
	BaseImages          dockerfile.BaseImages
	// Certificates, as PEM, are trusted by the build's steps.
	Certificates []byte
	// IgnoreLock builds as if there were no uv.lock.
	IgnoreLock bool
	// Platform, if empty, is the engine's own.
	Platform string

	Progress Progress
	Log      logrus.FieldLogger
}

// Progress hears how a conversion is going.
type Progress interface {
	// Stage names the stage that begins, and so ends the one before.
	Stage(name string)
	docker.Progress
}

// LogProgress is a [Progress] in plain lines, for a conversion among other work.
type LogProgress struct{ Log logrus.FieldLogger }

// Stage implements [Progress].
func (p LogProgress) Stage(name string) { p.Log.Info(name) }

// Detail implements [Progress].
func (p LogProgress) Detail(text string) { p.Log.Debug(text) }

// Output implements [Progress].
func (p LogProgress) Output(line string) { p.Log.Debug(line) }

// conversion is one run of Convert.
type conversion struct {
	Options
	source   source.Source
	tree     source.Tree
	engine   *docker.Engine
	draft    *bundle.Draft
	manifest openenv.Manifest
	meta     bundle.Metadata

	bytecodeFailure error
}

// Convert writes a package, whole or not at all.
func Convert(ctx context.Context, options Options) (_ *bundle.Bundle, err error) {
	c := &conversion{Options: options}
	if c.source, err = source.Parse(c.Source); err != nil {
		return nil, err
	}
	if err := c.checkKernel(); err != nil {
		return nil, err
	}
	if c.draft, err = bundle.NewDraft(c.Output, c.Force); err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, c.draft.Close()) }()
	obtain, err := c.plan(ctx)
	if err != nil {
		return nil, err
	}
	if c.engine, err = docker.Connect(ctx); err != nil {
		return nil, err
	}
	defer c.engine.Close()

	// The tag keeps Docker from pruning the image. It is the same each time, so
	// that old builds do not pile up under new names.
	tag := fmt.Sprintf("openenvvm/%s:%.12s", repositoryName(c.meta.EnvName), cache.Key(c.origin(), c.Dockerfile, c.Context, c.BuildArgs, c.Platform, c.IgnoreLock, fmt.Sprint(c.BaseImages)))
	image, err := obtain(tag)
	if err != nil {
		return nil, err
	}
	if image.Arch != "amd64" && image.Arch != "arm64" {
		return nil, fmt.Errorf("the image is for %s, but microVMs run on amd64 and arm64 only; see --platform", image.Arch)
	}
	machine := c.describe(image)
	c.Progress.Stage("Obtaining the kernel")
	if err := c.addKernel(ctx); err != nil {
		return nil, err
	}
	if err := c.addRootDisk(ctx, tag, image); err != nil {
		return nil, err
	}
	c.Progress.Stage("Writing the package")
	if err := c.draft.Commit(ctx, c.meta, machine); err != nil {
		return nil, err
	}
	return bundle.Open(c.draft.Output())
}

// plan does all that needs no Docker, and returns how to get the image under a tag.
func (c *conversion) plan(ctx context.Context) (obtain func(tag string) (*docker.Image, error), err error) {
	if c.source.Kind == source.Image {
		if c.Dockerfile+c.Context != "" {
			return nil, errors.New("an image is not built, so --file and --context do not apply to it; leave them out")
		}
		c.meta.EnvName = c.source.Name()
		return func(tag string) (*docker.Image, error) {
			c.Progress.Stage("Obtaining " + c.source.Location)
			return c.engine.Obtain(ctx, c.source.Location, tag, c.Platform, c.Progress)
		}, nil
	}
	if c.source.Kind != source.Folder {
		c.Progress.Stage("Fetching " + c.source.String())
	}
	if c.tree, err = c.source.Fetch(ctx, filepath.Join(c.draft.TempDir(), "source"), c.Progress.Detail); err != nil {
		return nil, err
	}
	c.readManifest(c.tree.Dir)
	r, err := c.findRecipe()
	if err != nil {
		return nil, err
	}
	if r.context != c.tree.Dir && source.Within(c.tree.Dir, r.context) && openenv.FindFile(c.tree.Dir, "openenv.yaml") == "" {
		c.readManifest(r.context)
	}
	return func(tag string) (*docker.Image, error) { return c.buildImage(ctx, r, tag) }, nil
}

// origin tells this environment from others of its name.
func (c *conversion) origin() string {
	if c.source.Kind == source.Folder {
		return c.tree.Dir
	}
	return c.source.String()
}
