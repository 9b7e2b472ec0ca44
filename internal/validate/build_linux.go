package validate

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/sirupsen/logrus"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/convert"
	"github.com/openenvvm/openenvvm/internal/docker"
	"github.com/openenvvm/openenvvm/internal/report"
)

// unreachable matches a build that failed for want of a network, which is no fault of the environment's.
const unreachable = `(?im)^.*(could ?n.t resolve host|failure in name resolution|name or service not known|no such host|ENOTFOUND|EAI_AGAIN|` +
	`dns error|network is unreachable|failed to connect to|connection timed out|i/o timeout).*$`

// checkBuild makes the target a package in dir, unless it is one, and names that in the launch options.
func (t *trial) checkBuild(ctx context.Context, target, dir string) report.Check {
	if isPackage(target) {
		t.Launch.Package = target
		pkg, err := bundle.Open(target)
		if err == nil {
			err = pkg.Verify(ctx)
		}
		if err != nil {
			return failed("Convert the environment again.", "%v", err)
		}
		return skipped("the target is a package already")
	}

	late := fmt.Errorf("the build did not end within %v", t.BuildTimeout)
	ctx, cancel := context.WithTimeoutCause(ctx, t.BuildTimeout, late)
	defer cancel()
	options := t.Convert
	options.Source, options.Output, options.Progress = target, filepath.Join(dir, "package"), logProgress{options.Log}
	pkg, err := convert.Convert(ctx, options)
	var build *docker.BuildError
	switch {
	case err == nil:
		t.Launch.Package = pkg.Dir
		return passed("built and converted, with a root disk of %d MiB", pkg.Metadata.Files[bundle.RootfsFile].Size>>20)
	case errors.Is(context.Cause(ctx), late):
		return failed("Find the step that hangs with --verbose, or raise --build-timeout.", "%v", late)
	case errors.Is(err, convert.ErrNothingToBuild):
		return failed("Add a Dockerfile.", "%v", err)
	case !errors.As(err, &build), strings.Contains(err.Error(), "o space left on device"), strings.Contains(build.Message, "network bridge not found"):
		return unjudged(err)
	}
	if line := regexp.MustCompile(unreachable).FindString(build.Output + "\n" + build.Message); line != "" {
		c := unjudged(fmt.Errorf("the build needs a host that this machine cannot reach: %s", strings.TrimSpace(line)))
		if c.Output = build.Output; strings.Contains(build.Step, "load metadata for") {
			c.Message, c.Output = "the registry of its base image cannot be reached from this machine", build.Message
			c.Remedy = "Name an image that can be, with --base-image."
		}
		return c
	}
	c := failed("Mend the Dockerfile, so that \"docker build\" succeeds.", "%v", err)
	if cause, remedy, found := strings.Cut(c.Message, "\n"); found {
		c.Message, c.Remedy = cause, remedy
	}
	return c
}

// isPackage also takes a package that has lost some of its files, so that they are named.
func isPackage(dir string) bool {
	_, diskErr := os.Lstat(filepath.Join(dir, bundle.RootfsFile))
	_, kernelErr := os.Lstat(filepath.Join(dir, bundle.KernelFile))
	return diskErr == nil || kernelErr == nil
}

// logProgress keeps a build's lines apart from those of other targets.
type logProgress struct{ log logrus.FieldLogger }

func (p logProgress) Stage(name string)  { p.log.Info(name) }
func (p logProgress) Detail(text string) { p.log.Debug(text) }
func (p logProgress) Output(line string) { p.log.Debug(line) }
