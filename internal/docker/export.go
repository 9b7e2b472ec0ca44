package docker

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/docker/docker/api/types/container"
)

// Export calls readFile with one file of an image, and then readAll with all as one tar. That is far quicker
// than Save, but it loses extended attributes other than capabilities, and adds the files that Docker gives every container.
func (e *Engine) Export(ctx context.Context, image *Image, file string, readFile, readAll func(io.Reader) error) error {
	return e.withFile(ctx, image, file, readFile, func(id string) error {
		stream, err := e.api.ContainerExport(ctx, id)
		if err != nil {
			return fmt.Errorf("reading the image from Docker: %w", err)
		}
		defer stream.Close()
		return readAll(stream)
	})
}

// ReadFile calls read with one file of an image.
func (e *Engine) ReadFile(ctx context.Context, image *Image, file string, read func(io.Reader) error) error {
	return e.withFile(ctx, image, file, read, func(string) error { return nil })
}

// withFile reads a file from a container that is never started, and then calls more with that container's id.
func (e *Engine) withFile(ctx context.Context, image *Image, file string, readFile func(io.Reader) error, more func(id string) error) (err error) {
	c, err := e.create(ctx, &container.Config{Image: image.Config.ID, Cmd: []string{"never-started"}}, &container.HostConfig{NetworkMode: "none"}, e.platformFor(image.Arch, "1.41"))
	if err != nil {
		return fmt.Errorf("reading the image from Docker: %w", err)
	}
	defer func() { err = errors.Join(err, c.Close()) }()
	if err := e.copyOut(ctx, c.id, file, readFile); err != nil {
		return fmt.Errorf("reading %s from Docker: %w", file, err)
	}
	return more(c.id)
}

func (e *Engine) copyOut(ctx context.Context, id, file string, read func(io.Reader) error) error {
	stream, _, err := e.api.CopyFromContainer(ctx, id, file)
	if err != nil {
		return err
	}
	defer stream.Close()
	archive := tar.NewReader(stream)
	if _, err := archive.Next(); err != nil {
		return err
	}
	return read(archive)
}
