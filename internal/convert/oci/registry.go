package oci

import (
	"context"
	"fmt"
	"io"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/openenvvm/openenvvm/internal/bundle/registry"
)

// Pull finds an image in a registry. Its layers are downloaded when they are opened, and kept in the cache.
func Pull(ctx context.Context, reference, arch string, progress registry.Progress) (*Image, error) {
	ref, err := name.ParseReference(reference)
	if err != nil {
		return nil, err
	}
	repository, err := registry.NewRepository(ctx, ref.Context())
	if err != nil {
		return nil, err
	}
	top, err := repository.Manifest(ctx, ref)
	if err != nil {
		return nil, err
	}
	image := &Image{}
	layers, err := image.resolve(top.Manifest, arch, func(d v1.Descriptor) ([]byte, error) {
		if d.MediaType.IsConfig() {
			return pullConfig(ctx, repository, ref, d)
		}
		found, err := repository.Manifest(ctx, ref.Context().Digest(d.Digest.String()))
		if err != nil {
			return nil, err
		}
		return found.Manifest, nil
	})
	if err != nil {
		return nil, err
	}
	image.blobs = func() (stored []*io.SectionReader, _ error) {
		blobs, err := repository.Fetch(ctx, ref.String(), layers, func(done, total int64) { progress("Downloading layers", done, total) })
		if err != nil {
			return nil, err
		}
		image.closers = append(image.closers, blobs.Close)
		for n, blob := range blobs {
			stored = append(stored, io.NewSectionReader(blob, 0, layers[n].Size))
		}
		return stored, nil
	}
	return image, nil
}

func pullConfig(ctx context.Context, repository *registry.Repository, ref name.Reference, d v1.Descriptor) ([]byte, error) {
	if d.Size > maxDocument {
		return nil, fmt.Errorf("its configuration is over the limit of %d MiB", maxDocument>>20)
	}
	blobs, err := repository.Fetch(ctx, ref.String(), []v1.Descriptor{d}, func(int64, int64) {})
	if err != nil {
		return nil, err
	}
	defer blobs.Close()
	return readDocument(blobs[0], d.Digest.String())
}
