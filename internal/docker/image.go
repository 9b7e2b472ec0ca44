package docker

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/openenvvm/openenvvm/internal/bundle"
)

// Image is what the engine says of an image.
type Image struct {
	Config bundle.Image
	Arch   string
	// Ports are the TCP ports named by EXPOSE.
	Ports []int
	// Layers are the digests of the layers' content, lowest first.
	Layers []string
	// HasTriggers says that a build on top of it runs ONBUILD steps.
	HasTriggers bool
}

// Inspect describes an image that the engine has.
func (e *Engine) Inspect(ctx context.Context, ref string) (*Image, error) {
	found, err := e.api.ImageInspect(ctx, ref)
	if err != nil {
		return nil, fmt.Errorf("inspecting the image %s: %w", ref, err)
	}
	image := &Image{Config: bundle.Image{ID: found.ID}, Arch: found.Architecture, Layers: found.RootFS.Layers}
	conf := found.Config
	if conf == nil {
		return image, nil
	}
	image.Config = bundle.Image{
		ID: found.ID, Entrypoint: conf.Entrypoint, Cmd: conf.Cmd, Env: conf.Env, WorkingDir: conf.WorkingDir,
		User: conf.User, Volumes: slices.Sorted(maps.Keys(conf.Volumes)), StopSignal: conf.StopSignal,
	}
	image.HasTriggers = len(conf.OnBuild) > 0
	for exposed := range conf.ExposedPorts {
		if port, err := strconv.ParseUint(strings.TrimSuffix(exposed, "/tcp"), 10, 16); err == nil {
			image.Ports = append(image.Ports, int(port))
		}
	}
	slices.Sort(image.Ports)
	return image, nil
}
