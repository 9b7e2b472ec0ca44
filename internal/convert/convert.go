// Package convert turns an environment into a package: it builds or reads the
// environment's image, and writes that as a root disk beside a kernel.
package convert

import (
	"context"
	"errors"
	"fmt"

	"github.com/sirupsen/logrus"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/convert/dockerfile"
	"github.com/openenvvm/openenvvm/internal/convert/oci"
	"github.com/openenvvm/openenvvm/internal/convert/source"
	"github.com/openenvvm/openenvvm/internal/convert/task"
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
	// Source is what [source.Parse] reads.
	Source string
	Output string
	// Force lets the new package replace one at Output.
	Force bool
	// Previous, if set, is an earlier package of the source whose root disk may be reused. The default is the one at Output.
	Previous string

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
	// Platform, if empty, is the engine's own, or else this machine's.
	Platform string
	// Pull asks the registry even for an image that the engine has.
	Pull bool
	// ForceBuild builds a task's Dockerfile even if the task names an image.
	ForceBuild bool

	// NoInit has every run make the command PID 1.
	NoInit bool
	// NoServer has every run serve only commands and files. A task implies it.
	NoServer bool

	NoBytecode bool
	// RunGuest, if not nil, lets bytecode be compiled with no engine.
	RunGuest GuestRunner

	Progress Progress
	Log      logrus.FieldLogger
}

// conversion is one run of Convert.
type conversion struct {
	Options
	source   source.Source
	tree     source.Tree
	engine   *docker.Engine
	stored   *oci.Image
	draft    *bundle.Draft
	manifest openenv.Manifest
	meta     bundle.Metadata
	// task is the environment that is converted, and taskPart its folder if that is not the agent's.
	task     task.Environment
	taskPart string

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
	defer c.release()
	image, err := c.obtain(ctx)
	if err != nil {
		return nil, err
	}
	if err := checkArch(image); err != nil {
		return nil, err
	}
	machine := c.describe(image)
	c.Progress.Stage("Obtaining the kernel")
	if err := c.writeKernel(ctx, c.draft.Path("")); err != nil {
		return nil, err
	}
	if err := c.addRootDisk(ctx, image); err != nil {
		return nil, err
	}
	c.Progress.Stage("Writing the package")
	if err := c.draft.Commit(ctx, c.meta, machine); err != nil {
		return nil, err
	}
	return bundle.Open(c.draft.Output())
}

func checkArch(image *docker.Image) error {
	if image.Arch != "amd64" && image.Arch != "arm64" {
		return fmt.Errorf("the image is for %s, but microVMs run on amd64 and arm64 only; see --platform", image.Arch)
	}
	return nil
}

func (c *conversion) release() {
	if c.engine != nil {
		_ = c.engine.Close()
	}
	if c.stored != nil {
		_ = c.stored.Close() // its files were only read
	}
	c.engine, c.stored = nil, nil
}
