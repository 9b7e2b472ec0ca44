// Package convert turns an environment into a package: it builds the
// environment's image, and writes that as a root disk beside a kernel.
package convert

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/sirupsen/logrus"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/docker"
	"github.com/openenvvm/openenvvm/internal/openenv"
)

// The size of a VM, unless the options say otherwise.
const (
	DefaultMemoryMiB = 512
	DefaultVCPUs     = 1
)

// Options says what to convert, and how.
type Options struct {
	Source string
	Output string
	// Force lets the new package replace one at Output.
	Force bool

	// Machine's zero fields take their defaults.
	Machine bundle.Machine
	// Kernel is the path of a kernel to use instead of the default.
	Kernel string

	BuildArgs    map[string]string
	BuildNetwork string
	BaseImages   docker.BaseImages
	Platform     string

	Progress Progress
	Log      logrus.FieldLogger
}

// Progress hears how a conversion is going.
type Progress interface {
	// Stage names the stage that begins, and so ends the one before.
	Stage(name string)
	docker.Progress
}

// conversion is one run of Convert.
type conversion struct {
	Options
	engine   *docker.Engine
	draft    *bundle.Draft
	manifest openenv.Manifest
	meta     bundle.Metadata

	bytecodeFailure error
}

// Convert writes a package, whole or not at all.
func Convert(ctx context.Context, options Options) (_ *bundle.Bundle, err error) {
	c := &conversion{Options: options}
	recipe, err := findRecipe(c.Source)
	if err != nil {
		return nil, err
	}
	if c.manifest, err = openenv.ReadManifest(recipe.dir); err != nil {
		c.Log.Warnf("Ignoring the manifest: %v", err)
	}
	c.meta.EnvName = cmp.Or(c.manifest.Name, filepath.Base(recipe.dir))
	machine := bundle.Machine{
		MemoryMiB: cmp.Or(c.Machine.MemoryMiB, DefaultMemoryMiB),
		VCPUs:     cmp.Or(c.Machine.VCPUs, DefaultVCPUs),
	}
	if err := errors.Join(machine.Check(), c.checkKernel()); err != nil {
		return nil, err
	}

	if c.draft, err = bundle.NewDraft(c.Output, c.Force); err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, c.draft.Close()) }()
	if c.engine, err = docker.Connect(ctx); err != nil {
		return nil, err
	}
	defer c.engine.Close()

	if err := c.assemble(ctx, recipe); err != nil {
		return nil, err
	}
	c.Progress.Stage("Writing the package")
	if err := c.draft.Commit(ctx, c.meta, machine); err != nil {
		return nil, err
	}
	return bundle.Open(c.draft.Output())
}

// assemble writes the root disk and the kernel into the draft.
func (c *conversion) assemble(ctx context.Context, recipe recipe) error {
	c.Progress.Stage("Building " + recipe.dockerfile)
	tag, image, err := c.buildImage(ctx, recipe)
	if err != nil {
		return err
	}
	if image.Arch != "amd64" && image.Arch != "arm64" {
		return fmt.Errorf("the image is for %s, but microVMs run on amd64 and arm64 only", image.Arch)
	}
	c.meta.Arch, c.meta.Image = image.Arch, image.Config
	for _, port := range slices.Concat(c.manifest.Ports, image.Ports) {
		if !slices.Contains(c.meta.PortHints, port) {
			c.meta.PortHints = append(c.meta.PortHints, port)
		}
	}
	if len(image.Config.Entrypoint)+len(image.Config.Cmd) == 0 {
		c.Log.Warn("The image has no CMD or ENTRYPOINT, so give run a command after --")
	}

	c.Progress.Stage("Obtaining the kernel")
	if err := c.addKernel(ctx); err != nil {
		return err
	}
	return c.addRootDisk(ctx, tag, image)
}
