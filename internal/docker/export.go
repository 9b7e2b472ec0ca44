package docker

import (
	"context"
	"errors"
	"fmt"
	"io"

	cerrdefs "github.com/containerd/errdefs"
	"github.com/docker/docker/api/types/container"
)

// Export calls read with an image's files as one tar, if the image has a file at
// marker. That is far quicker than Save, but it loses extended attributes other
// than capabilities, and adds the files that Docker gives every container.
func (e *Engine) Export(ctx context.Context, image *Image, marker string, read func(io.Reader) error) (exported bool, err error) {
	c, err := e.create(ctx, &container.Config{Image: image.Config.ID, Cmd: []string{"never-started"}}, &container.HostConfig{NetworkMode: "none"}, e.platformFor(image.Arch, "1.41"))
	if err != nil {
		return false, fmt.Errorf("reading the image from Docker: %w", err)
	}
	defer func() { err = errors.Join(err, c.Close()) }()
	if _, err := e.api.ContainerStatPath(ctx, c.id, marker); cerrdefs.IsNotFound(err) {
		return false, nil
	} else if err != nil {
		return false, fmt.Errorf("reading the image from Docker: %w", err)
	}
	stream, err := e.api.ContainerExport(ctx, c.id)
	if err != nil {
		return false, fmt.Errorf("reading the image from Docker: %w", err)
	}
	defer stream.Close()
	return true, read(stream)
}
