package registry

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/partial"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"github.com/klauspost/compress/zstd"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/store/cache"
	"github.com/openenvvm/openenvvm/internal/store/workdir"
)

// Push stores the package in dir under a reference, and returns one by digest.
// The manifest goes last, so the reference never names half a package.
func Push(ctx context.Context, dir, reference string, progress Progress) (string, error) {
	ref, err := parseReference(reference)
	if err != nil {
		return "", err
	}
	pkg, err := bundle.Open(dir)
	if err == nil {
		err = pkg.Verify(ctx)
	}
	if err != nil {
		return "", err
	}
	pusher, err := remote.NewPusher(append(remoteOptions(ctx), remote.WithRetryBackoff(remote.Backoff{Duration: time.Second, Factor: 2, Jitter: 0.1, Steps: attempts}))...)
	if err != nil {
		return "", err
	}
	root, err := cache.Dir("packages")
	if err != nil {
		return "", err
	}
	work, err := workdir.New(root, "push-")
	if err != nil {
		return "", err
	}
	defer work.Remove()

	// The small blob goes first, so that a refusal comes before any compressing.
	about, _ := json.Marshal(map[string]string{"name": pkg.Metadata.EnvName, "architecture": pkg.Metadata.Arch, "os": "linux"})
	config := static.NewLayer(about, configType)
	if err := pusher.Upload(ctx, ref.Context(), config); err != nil {
		return "", fmt.Errorf("pushing to %s: %w", ref, explain(err))
	}
	described, _ := partial.Descriptor(config) // it is in memory
	manifest := v1.Manifest{SchemaVersion: 2, MediaType: types.OCIManifestSchema1, Config: *described}
	for _, name := range pkg.Names() {
		b := &blob{ctx: ctx, path: filepath.Join(work.Path, name), progress: progress}
		if err := b.compress(pkg, name); err != nil {
			return "", err
		}
		layer, _ := partial.CompressedToLayer(b) // it only wraps
		if err := errors.Join(pusher.Upload(ctx, ref.Context(), layer), os.Remove(b.path)); err != nil {
			return "", fmt.Errorf("pushing %s to %s: %w", name, ref, explain(err))
		}
		manifest.Layers = append(manifest.Layers, b.descriptor)
	}
	text, _ := json.Marshal(manifest) // plain data cannot fail
	if err := pusher.Put(ctx, ref, rawManifest(text)); err != nil {
		return "", fmt.Errorf("pushing to %s: %w", ref, explain(err))
	}
	return ref.Context().Digest(fmt.Sprintf("sha256:%x", sha256.Sum256(text))).String(), nil
}

type rawManifest []byte

func (m rawManifest) RawManifest() ([]byte, error)      { return m, nil }
func (rawManifest) MediaType() (types.MediaType, error) { return types.OCIManifestSchema1, nil }

// blob is a file, compressed on disk so that its digest is known ahead and its upload can be tried again.
type blob struct {
	ctx        context.Context
	path       string
	descriptor v1.Descriptor
	progress   Progress
}

// compress gives the same bytes for the same file, so packages share their kernel's blob.
func (b *blob) compress(pkg *bundle.Bundle, name string) (err error) {
	in, err := pkg.OpenFile(name)
	if err != nil {
		return err
	}
	defer in.Close()
	info, err := in.Stat()
	if err != nil {
		return err
	}
	out, err := os.Create(b.path)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, out.Close()) }()
	hash := sha256.New()
	encoder, err := zstd.NewWriter(io.MultiWriter(out, hash))
	if err != nil {
		return err
	}
	size, err := io.Copy(encoder, &counter{Reader: in, ctx: b.ctx, tell: func(done int64) { b.progress("Compressing "+name, done, info.Size()) }})
	if err = errors.Join(err, encoder.Close()); err != nil {
		return err
	}
	b.descriptor = v1.Descriptor{
		MediaType: fileType, Digest: v1.Hash{Algorithm: "sha256", Hex: hex.EncodeToString(hash.Sum(nil))},
		Annotations: map[string]string{nameKey: name, sizeKey: strconv.FormatInt(size, 10)},
	}
	b.descriptor.Size, err = out.Seek(0, io.SeekCurrent)
	return err
}

func (b *blob) Digest() (v1.Hash, error)            { return b.descriptor.Digest, nil }
func (b *blob) Size() (int64, error)                { return b.descriptor.Size, nil }
func (b *blob) MediaType() (types.MediaType, error) { return fileType, nil }

func (b *blob) Compressed() (io.ReadCloser, error) {
	file, err := os.Open(b.path)
	if err != nil {
		return nil, err
	}
	tell := func(done int64) { b.progress("Pushing "+b.descriptor.Annotations[nameKey], done, b.descriptor.Size) }
	return struct {
		io.Reader
		io.Closer
	}{&counter{Reader: file, ctx: b.ctx, tell: tell}, file}, nil
}
