package docker

import (
	"archive/tar"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
)

// Archive is an image as "docker save" writes it, in a temporary file. Saved
// layers keep every extended attribute, which an exported container does not.
type Archive struct {
	file   *os.File
	layers []*io.SectionReader
}

// Save copies an image into tempDir. The caller closes the archive.
func (e *Engine) Save(ctx context.Context, ref, tempDir string) (*Archive, error) {
	stream, err := e.api.ImageSave(ctx, []string{ref})
	if err != nil {
		return nil, fmt.Errorf("reading the image from Docker: %w", err)
	}
	defer stream.Close()
	return readArchive(stream, tempDir)
}

// readArchive needs a file because the list of layers comes after them.
func readArchive(stream io.Reader, tempDir string) (*Archive, error) {
	file, err := os.CreateTemp(tempDir, "image-*.tar")
	if err != nil {
		return nil, err
	}
	a := &Archive{file: file}
	if _, err = io.CopyBuffer(struct{ io.Writer }{file}, stream, make([]byte, 1<<20)); err == nil {
		err = a.index()
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("reading the image from Docker: %w", err), a.Close())
	}
	return a, nil
}

func (a *Archive) index() error {
	if _, err := a.file.Seek(0, io.SeekStart); err != nil {
		return err
	}
	members := map[string]*io.SectionReader{}
	links := map[string]string{} // older engines store a repeated layer as a link
	for in := tar.NewReader(a.file); ; {
		header, err := in.Next()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return err
		}
		offset, err := a.file.Seek(0, io.SeekCurrent)
		if err != nil {
			return err
		}
		if name := path.Clean(header.Name); header.Typeflag == tar.TypeSymlink {
			links[name] = path.Join(path.Dir(name), header.Linkname)
		} else {
			members[name] = io.NewSectionReader(a.file, offset, header.Size)
		}
	}

	var images []struct{ Layers []string }
	if manifest := members["manifest.json"]; manifest == nil || json.NewDecoder(manifest).Decode(&images) != nil || len(images) == 0 {
		return errors.New("the archive has no usable manifest.json")
	}
	for _, name := range images[0].Layers {
		layer := members[name]
		if layer == nil {
			layer = members[links[name]]
		}
		if layer == nil {
			return fmt.Errorf("the archive lacks the layer %s", name)
		}
		a.layers = append(a.layers, layer)
	}
	return nil
}

// Layers returns the number of layers.
func (a *Archive) Layers() int { return len(a.layers) }

// OpenLayer returns a layer, counted from the lowest, as a plain tar.
func (a *Archive) OpenLayer(index int) (io.ReadCloser, error) {
	layer := io.NewSectionReader(a.layers[index].Outer())
	// Engines that keep their images in containerd save the layers compressed.
	magic := make([]byte, 4)
	_, _ = layer.ReadAt(magic, 0)
	switch {
	case bytes.HasPrefix(magic, []byte{0x1f, 0x8b}):
		return gzip.NewReader(layer)
	case bytes.Equal(magic, []byte{0x28, 0xb5, 0x2f, 0xfd}):
		decoder, err := zstd.NewReader(layer)
		if err != nil {
			return nil, err
		}
		return decoder.IOReadCloser(), nil
	}
	return seekableLayer{layer}, nil
}

// Close deletes the archive.
func (a *Archive) Close() error { return errors.Join(a.file.Close(), os.Remove(a.file.Name())) }

// seekableLayer lets a tar reader skip content, which io.NopCloser would prevent.
type seekableLayer struct{ *io.SectionReader }

func (seekableLayer) Close() error { return nil }
