// Package kernel obtains a guest's kernel.
package kernel

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/gofrs/flock"

	"github.com/openenvvm/openenvvm/internal/convert/oci"
	"github.com/openenvvm/openenvvm/internal/docker"
	"github.com/openenvvm/openenvvm/internal/store/cache"
	"github.com/openenvvm/openenvvm/internal/store/flush"
	"github.com/openenvvm/openenvvm/internal/store/workdir"
	"github.com/openenvvm/openenvvm/kernels"
)

// Default returns a folder that holds Debian's cloud kernel for arch and its
// modules, named as in a package. The first time it downloads them. Failing that
// it tries build, whose Dockerfile is [kernels.Debian] or an edit of it.
func Default(ctx context.Context, arch string, build docker.Build, progress func(what string, done, total int64)) (string, error) {
	root, err := cache.Dir("kernels")
	if err != nil {
		return "", err
	}
	dir := filepath.Join(root, arch+"-"+cache.Key(kernels.Debian))
	obtaining := flock.New(dir + ".lock")
	defer obtaining.Close()
	if _, err := obtaining.TryLockContext(ctx, 50*time.Millisecond); err != nil {
		return "", err
	}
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
	if err := newMirror(kernels.DebianKey).fetchKernel(ctx, arch, draft, progress); err != nil {
		// A company's base image may know a mirror that this machine does not.
		if buildErr := obtainInBuild(ctx, arch, build, draft); buildErr != nil {
			return "", explain(ctx, err, buildErr)
		}
	}
	if err := flush.Files(draft); err != nil {
		return "", err
	}
	return dir, os.Rename(draft, dir)
}

// explain joins the two failures into one message. It wraps neither, or a failed kernel build would be taken for the environment's own.
func explain(ctx context.Context, downloadErr, buildErr error) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	text := fmt.Sprintf("%v\nCheck the network and HTTP_PROXY, or set %s to a mirror of debian-security. Offline, give a kernel with --kernel", downloadErr, MirrorVariable)
	if absent := new(docker.AbsentError); !errors.As(buildErr, &absent) {
		text += fmt.Sprintf("\nA build on Debian 12's image could not obtain it either: %v", buildErr)
	}
	return errors.New(text)
}

func obtainInBuild(ctx context.Context, arch string, build docker.Build, dir string) error {
	engine, err := docker.Connect(ctx)
	if err != nil {
		return err
	}
	defer engine.Close()
	build.Tag, build.Platform = docker.TagPrefix+"kernel:"+arch, "linux/"+arch
	built, err := engine.Build(ctx, build)
	if err != nil {
		return err
	}
	image, err := oci.Save(ctx, engine, built, filepath.Dir(dir))
	if err != nil {
		return err
	}
	defer image.Close()
	layers, err := image.OpenLayers()
	if err != nil {
		return err
	}
	files, err := layers[len(layers)-1].Open()
	if err != nil {
		return err
	}
	defer files.Close()
	return unpack(files, arch, dir)
}
