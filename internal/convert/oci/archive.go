package oci

import (
	"archive/tar"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"

	"github.com/openenvvm/openenvvm/internal/docker"
)

const (
	manifestFile = "manifest.json"
	// maxMembers and maxMemberName bound the memory for an archive's list of files.
	maxMembers    = 100_000
	maxMemberName = 1024
	// maxArchive bounds what a compressed archive may unpack to. It is the size of the largest root disk.
	maxArchive = 1 << 40
)

var (
	errCutShort  = errors.New("the archive is cut short; copy or save it again")
	errNoArchive = errors.New(`it is cut short, or is no archive of an image; docker save writes one, and docker export does not`)
)

// OpenArchive opens an image in a file that "docker save" wrote, or in a tar of an OCI layout. The tag may be
// empty if it holds one image. One that is compressed, or is a pipe, is first copied into tempDir.
func OpenArchive(ctx context.Context, name, tag, arch, tempDir string) (_ *Image, err error) {
	file, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	image := &Image{closers: []func() error{file.Close}}
	defer image.closeIfFailed(&err)
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	stored := io.NewSectionReader(file, 0, info.Size())
	if info.IsDir() {
		return nil, errors.New("it is a folder; write oci-layout:DIR for one in the OCI layout")
	} else if !info.Mode().IsRegular() {
		if stored, err = image.keep(ctx, file, tempDir); err != nil {
			return nil, err
		}
	}
	return image, image.readArchive(ctx, stored, tag, arch, tempDir)
}

// Save copies an image out of an engine, into tempDir.
func Save(ctx context.Context, engine *docker.Engine, wanted *docker.Image, tempDir string) (_ *Image, err error) {
	stream, err := engine.Save(ctx, wanted)
	if err != nil {
		return nil, fmt.Errorf("reading the image from the engine: %w", err)
	}
	defer stream.Close()
	image := &Image{}
	defer image.closeIfFailed(&err)
	stored, err := image.keep(ctx, stream, tempDir)
	if err == nil {
		err = image.readArchive(ctx, stored, "", wanted.Arch, tempDir)
	}
	if err == nil && !slices.Equal(image.Layers, wanted.Layers) {
		err = errors.New("it gave another image's layers")
	}
	if err != nil {
		return nil, fmt.Errorf("reading the image from the engine: %w", err)
	}
	return image, nil
}

func (i *Image) closeIfFailed(err *error) {
	if *err != nil {
		*err = errors.Join(*err, i.Close())
	}
}

// keep copies a stream to a file that lasts as long as the image, since an archive lists its layers only after them.
func (i *Image) keep(ctx context.Context, stream io.Reader, tempDir string) (*io.SectionReader, error) {
	file, err := os.CreateTemp(tempDir, "image-*.tar")
	if err != nil {
		return nil, err
	}
	i.closers = append(i.closers, func() error { return errors.Join(file.Close(), os.Remove(file.Name())) })
	defer context.AfterFunc(ctx, func() { _ = file.Close() })()
	size, err := io.CopyBuffer(struct{ io.Writer }{file}, io.LimitReader(stream, maxArchive), make([]byte, 1<<20))
	if errors.Is(err, io.ErrUnexpectedEOF) {
		err = errCutShort
	}
	return io.NewSectionReader(file, 0, size), err
}

func (i *Image) readArchive(ctx context.Context, stored *io.SectionReader, tag, arch, tempDir string) error {
	stream, err := decompress(stored)
	if err != nil {
		return err
	}
	defer stream.Close()
	if _, plain := stream.(plainTar); !plain {
		if stored, err = i.keep(ctx, stream, tempDir); err != nil {
			return err
		}
	}
	open, err := listMembers(stored)
	if err != nil {
		return err
	}
	if _, err := open(manifestFile); err == nil {
		return i.readSaved(tag, arch, open)
	}
	if _, err := open(indexFile); err == nil {
		return i.readLayout(tag, arch, open)
	}
	return errNoArchive
}

func listMembers(archive *io.SectionReader) (opener, error) {
	members := map[string]*io.SectionReader{}
	links := map[string]string{} // older engines store a repeated layer as a link
	for in := tar.NewReader(archive); ; {
		header, err := in.Next()
		switch {
		case errors.Is(err, io.EOF):
			return func(name string) (*io.SectionReader, error) {
				for _, name := range []string{path.Clean(name), links[path.Clean(name)]} {
					if member := members[name]; member != nil {
						return member, nil
					}
				}
				return nil, fs.ErrNotExist
			}, nil
		case errors.Is(err, io.ErrUnexpectedEOF):
			return nil, errCutShort
		case errors.Is(err, tar.ErrHeader), err == nil && (len(members)+len(links) == maxMembers || len(header.Name)+len(header.Linkname) > maxMemberName):
			return nil, errNoArchive
		case err != nil:
			return nil, err
		}
		offset, _ := archive.Seek(0, io.SeekCurrent) // it is only arithmetic
		if name := path.Clean("./" + header.Name); header.Typeflag == tar.TypeSymlink {
			links[name] = path.Join(path.Dir(name), header.Linkname)
		} else {
			members[name] = io.NewSectionReader(archive, offset, header.Size)
		}
	}
}

// saved is an entry of manifest.json.
type saved struct {
	Config           string
	RepoTags, Layers []string
}

func (i *Image) readSaved(tag, arch string, open opener) error {
	text, err := open.document(manifestFile, "")
	if err != nil {
		return err
	}
	var images []saved
	if json.Unmarshal(text, &images) != nil {
		return errNoArchive
	}
	if images, err = chooseTag(images, tag, func(s saved) []string { return s.RepoTags }); err != nil {
		return err
	}
	image, digest := images[0], ""
	if hex := regexp.MustCompile(`[0-9a-f]{64}`).FindString(path.Base(image.Config)); hex != "" {
		digest = "sha256:" + hex
	}
	config, err := open.document(image.Config, digest)
	if err != nil {
		return missing(image.Config, err)
	}
	if err := i.describe(config, arch, len(image.Layers)); err != nil {
		return err
	}
	return i.findLayers(image.Layers, open)
}
