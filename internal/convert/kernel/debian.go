// Package kernel obtains a guest's kernel.
package kernel

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/ulikunitz/xz"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/docker"
	"github.com/openenvvm/openenvvm/internal/store/cache"
	"github.com/openenvvm/openenvvm/internal/store/workdir"
	"github.com/openenvvm/openenvvm/kernels"
)

// Default returns a folder that holds Debian's cloud kernel for arch and its
// modules, named as in a package. The first time it obtains them through
// build, whose Dockerfile is [kernels.Debian] or an edit of it.
func Default(ctx context.Context, arch string, build docker.Build) (string, error) {
	root, err := cache.Dir("kernels")
	if err != nil {
		return "", err
	}
	dir := filepath.Join(root, arch+"-"+cache.Key(kernels.Debian))
	if _, err := os.Stat(dir); err == nil {
		return dir, nil
	}
	work, err := workdir.New(root, "draft-")
	if err != nil {
		return "", err
	}
	defer work.Remove()

	draft := filepath.Join(work.Path, "kernel")
	if err := os.Mkdir(draft, 0o700); err != nil {
		return "", err
	}
	if err := obtain(ctx, arch, build, draft); err != nil {
		return "", err
	}
	// Another convert may have finished first, with the same files.
	if err := os.Rename(draft, dir); err != nil && !errors.Is(err, os.ErrExist) {
		return "", err
	}
	return dir, nil
}

func obtain(ctx context.Context, arch string, build docker.Build, dir string) error {
	engine, err := docker.Connect(ctx)
	if err != nil {
		return err
	}
	defer engine.Close()
	build.Tag, build.Platform = "openenvvm/kernel:"+arch, "linux/"+arch
	id, err := engine.Build(ctx, build)
	if err != nil {
		return err
	}
	archive, err := engine.Save(ctx, id, filepath.Dir(dir))
	if err != nil {
		return err
	}
	defer archive.Close()
	layer, err := archive.OpenLayer(archive.Layers() - 1)
	if err != nil {
		return err
	}
	defer layer.Close()
	return unpack(tar.NewReader(layer), arch, dir)
}

// unpack decompresses here what a guest would otherwise decompress at each boot.
func unpack(in *tar.Reader, arch, dir string) error {
	var image []byte
	var modules bytes.Buffer
	out := tar.NewWriter(&modules)
	for {
		header, err := in.Next()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return err
		}
		if name := path.Base(header.Name); name == "vmlinuz" {
			image, err = io.ReadAll(in)
		} else if strings.HasSuffix(name, ".ko.xz") {
			err = addModule(out, strings.TrimSuffix(name, ".xz"), in)
		}
		if err != nil {
			return fmt.Errorf("unpacking %s: %w", header.Name, err)
		}
	}
	if err := out.Close(); err != nil {
		return err
	}
	image, err := Bootable(image, arch)
	if err != nil {
		return err
	}
	return errors.Join(
		os.WriteFile(filepath.Join(dir, bundle.KernelFile), image, 0o644),
		os.WriteFile(filepath.Join(dir, bundle.ModulesFile), modules.Bytes(), 0o644),
	)
}

func addModule(out *tar.Writer, name string, packed io.Reader) error {
	reader, err := xz.NewReader(packed)
	if err != nil {
		return err
	}
	module, err := io.ReadAll(reader)
	if err != nil {
		return err
	}
	if err := out.WriteHeader(&tar.Header{Name: name, Mode: 0o644, Size: int64(len(module))}); err != nil {
		return err
	}
	_, err = out.Write(module)
	return err
}
