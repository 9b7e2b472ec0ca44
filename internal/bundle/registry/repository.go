package registry

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"sync/atomic"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
	"golang.org/x/sync/errgroup"

	"github.com/openenvvm/openenvvm/internal/network/download"
	"github.com/openenvvm/openenvvm/internal/store/blob"
)

// parallelBlobs is what Docker uses.
const parallelBlobs = 3

// Repository reads one repository of a registry, with the user's Docker credentials.
type Repository struct {
	name   name.Repository
	puller *remote.Puller
	// client logs in only once a blob is missing from the cache.
	client func() (*http.Client, error)
}

// NewRepository returns a reader that lasts as long as ctx.
func NewRepository(ctx context.Context, repository name.Repository) (*Repository, error) {
	puller, err := remote.NewPuller(remoteOptions(ctx)...)
	return &Repository{repository, puller, sync.OnceValues(func() (*http.Client, error) {
		login, err := authn.Resolve(ctx, authn.DefaultKeychain, repository)
		if err != nil {
			return nil, err
		}
		through, err := transport.NewWithContext(ctx, repository.Registry, login, remote.DefaultTransport, []string{repository.Scope(transport.PullScope)})
		return &http.Client{Transport: through}, err
	})}, err
}

// Manifest returns what a tag or a digest of the repository names.
func (r *Repository) Manifest(ctx context.Context, ref name.Reference) (*remote.Descriptor, error) {
	found, err := r.puller.Get(ctx, ref)
	return found, explain(err, ref.Context().Registry)
}

// Blobs are open blobs of the cache.
type Blobs []*blob.Blob

// Close lets them be evicted.
func (b Blobs) Close() (err error) {
	for _, each := range b {
		if each != nil {
			err = errors.Join(err, each.Close())
		}
	}
	return err
}

// Fetch brings blobs into the cache, and tells progress of them as one transfer. The caller closes them.
func (r *Repository) Fetch(ctx context.Context, label string, wanted []v1.Descriptor, progress func(done, total int64)) (Blobs, error) {
	var total int64
	var done atomic.Int64
	for _, d := range wanted {
		total += d.Size
	}
	blobs := make(Blobs, len(wanted))
	fetches, fetching := errgroup.WithContext(ctx)
	fetches.SetLimit(parallelBlobs)
	for i, d := range wanted {
		fetches.Go(func() (err error) {
			var counted int64
			count := func(now int64) int64 {
				gain := now - counted
				counted = now
				return done.Add(gain)
			}
			blobs[i], err = blob.Open(fetching, d.Digest.Hex, label, func(path string) error {
				return r.download(fetching, d, path, func(now int64) { progress(count(now), total) })
			})
			if err != nil {
				return fmt.Errorf("the blob %.19s: %w", d.Digest, explain(err, r.name.Registry))
			}
			count(d.Size)
			return nil
		})
	}
	if err := errors.Join(fetches.Wait(), blob.Evict()); err != nil {
		return nil, errors.Join(err, blobs.Close())
	}
	return blobs, nil
}

func (r *Repository) download(ctx context.Context, d v1.Descriptor, path string, progress func(done int64)) error {
	client, err := r.client()
	if err != nil {
		return err
	}
	return download.Client{
		HTTP:    client,
		Explain: func(response *http.Response) error { return transport.CheckError(response, http.StatusOK) },
	}.Fetch(ctx, download.File{
		URL:  fmt.Sprintf("%s://%s/v2/%s/blobs/%s", r.name.Scheme(), r.name.RegistryStr(), r.name.RepositoryStr(), d.Digest),
		Size: d.Size, SHA256: d.Digest.Hex, Progress: progress,
	}, path)
}
