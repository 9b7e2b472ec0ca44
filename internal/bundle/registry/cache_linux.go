package registry

import (
	"context"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/store/snapshot"
)

// Open reads the package in a folder, or that of an oci:REF, which is kept in the cache
// until release. A tag is looked up each time; a digest that is cached needs no registry.
func Open(ctx context.Context, target string, progress Progress) (_ *bundle.Bundle, release func(), err error) {
	if !IsReference(target) {
		pkg, err := bundle.Open(target)
		return pkg, func() {}, err
	}
	ref, err := parseReference(target)
	if err != nil {
		return nil, nil, err
	}
	var a *artifact
	digest, pinned := ref.(name.Digest)
	if !pinned {
		if a, err = find(ctx, ref, progress); err != nil {
			return nil, nil, err
		}
		digest = a.ref
	}
	entry, err := snapshot.Open(ctx, "package-"+strings.TrimPrefix(digest.DigestStr(), "sha256:")[:32], snapshot.Builder{
		Label: ref.String(), Waiting: func() {}, Durable: true,
		Build: func(dir string) (err error) {
			if a == nil {
				if a, err = find(ctx, ref, progress); err != nil {
					return err
				}
			}
			others, err := snapshot.Root()
			if err != nil {
				return err
			}
			return a.download(ctx, dir, others)
		},
	})
	if err != nil {
		return nil, nil, err
	}
	release = func() { _ = entry.Close() }
	pkg, err := bundle.Open(entry.Dir)
	if err != nil {
		release()
	}
	return pkg, release, err
}
