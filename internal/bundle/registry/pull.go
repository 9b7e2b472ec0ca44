package registry

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
	"github.com/klauspost/compress/zstd"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/host/sparse"
)

const (
	// maxFile is the size of the largest root disk.
	maxFile = 1 << 40
	// stallTimeout is how long a download may bring nothing.
	stallTimeout = time.Minute
)

// A package in a registry.
type artifact struct {
	ref      name.Digest
	files    []file
	puller   *remote.Puller
	progress Progress
}

type file struct {
	name string
	size int64
	blob v1.Descriptor
}

// Pull writes a package to output, whole or not at all, and returns its reference by digest.
func Pull(ctx context.Context, reference, output string, force bool, progress Progress) (_ string, err error) {
	ref, err := parseReference(reference)
	if err != nil {
		return "", err
	}
	draft, err := bundle.NewDraft(output, force)
	if err != nil {
		return "", err
	}
	defer func() { err = errors.Join(err, draft.Close()) }()
	a, err := find(ctx, ref, progress)
	if err == nil {
		err = a.download(ctx, draft.Path(""))
	}
	if err != nil {
		return "", err
	}
	return a.ref.String(), draft.Publish(ctx)
}

func find(ctx context.Context, ref name.Reference, progress Progress) (*artifact, error) {
	puller, err := remote.NewPuller(remoteOptions(ctx)...)
	if err != nil {
		return nil, err
	}
	found, err := puller.Get(ctx, ref)
	if err != nil {
		return nil, fmt.Errorf("pulling %s: %w", ref, explain(err))
	}
	files, err := parseManifest(found.Manifest)
	if err != nil {
		return nil, fmt.Errorf("%s %w", ref, err)
	}
	return &artifact{ref.Context().Digest(found.Digest.String()), files, puller, progress}, nil
}

func parseManifest(text []byte) (files []file, _ error) {
	manifest, err := v1.ParseManifest(bytes.NewReader(text))
	if err != nil || manifest.Config.MediaType != configType {
		return nil, errors.New(`is not a package of openenvvm; if it is an image, make one with "openenvvm convert docker:IMAGE"`)
	}
	seen := map[string]bool{}
	for _, blob := range manifest.Layers {
		f := file{name: blob.Annotations[nameKey], blob: blob}
		f.size, err = strconv.ParseInt(blob.Annotations[sizeKey], 10, 64)
		if err != nil || f.size < 0 || f.size > maxFile || !bundle.IsFileName(f.name) || seen[f.name] || blob.MediaType != fileType || blob.Digest.Algorithm != "sha256" {
			return nil, fmt.Errorf("has %.64q, which is no file of a package; push it again, or upgrade openenvvm", f.name)
		}
		files, seen[f.name] = append(files, f), true
	}
	return files, nil
}

// download writes the files into dir, and checks that they make a package.
func (a *artifact) download(ctx context.Context, dir string) error {
	for _, f := range a.files {
		fetch := a.fetch
		if f.name == bundle.KernelFile || f.name == bundle.ModulesFile {
			fetch = a.fetchShared
		}
		if err := fetch(ctx, f, filepath.Join(dir, f.name)); err != nil {
			return fmt.Errorf("pulling %s of %s: %w", f.name, a.ref, explain(err))
		}
	}
	pkg, err := bundle.Open(dir)
	if err == nil {
		err = pkg.Verify(ctx)
	}
	if err != nil {
		return fmt.Errorf("%s is not a sound package: %w", a.ref, err)
	}
	return nil
}

func (a *artifact) fetch(ctx context.Context, f file, path string) error {
	for attempt := 1; ; attempt++ {
		err := a.fetchOnce(ctx, f, path)
		var onDisk *fs.PathError
		var refusal *transport.Error
		if err == nil || attempt == attempts || errors.As(err, &onDisk) || errors.As(err, &refusal) && !refusal.Temporary() {
			return err
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(time.Duration(attempt) * 300 * time.Millisecond):
		}
	}
}

func (a *artifact) fetchOnce(ctx context.Context, f file, path string) (err error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	stalled := time.AfterFunc(stallTimeout, func() { cancel(fmt.Errorf("the registry sent nothing for %v", stallTimeout)) })
	defer stalled.Stop()
	layer, err := a.puller.Layer(ctx, a.ref.Context().Digest(f.blob.Digest.String()))
	if err != nil {
		return err
	}
	// It checks the digest when it reaches the end.
	compressed, err := layer.Compressed()
	if err != nil {
		return err
	}
	defer compressed.Close()
	decoder, err := zstd.NewReader(&counter{Reader: compressed, ctx: ctx, tell: func(done int64) {
		stalled.Reset(stallTimeout)
		a.progress("Pulling "+f.name, done, f.blob.Size)
	}})
	if err != nil {
		return err
	}
	defer decoder.Close()
	out, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o644)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, out.Close()) }()
	size, err := (&sparse.File{File: out}).ReadFrom(io.LimitReader(decoder, f.size+1))
	if err == nil && size != f.size {
		err = fmt.Errorf("it does not have the %d bytes that the manifest states", f.size)
	}
	if err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	return errors.Join(out.Truncate(size), out.Sync())
}
