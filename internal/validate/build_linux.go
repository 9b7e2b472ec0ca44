package validate

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/convert"
	"github.com/openenvvm/openenvvm/internal/docker"
	"github.com/openenvvm/openenvvm/internal/registry"
	"github.com/openenvvm/openenvvm/internal/report"
)

// unreachable matches a build that failed for want of a network, which is no fault of the environment's.
const unreachable = `(?im)^.*(could ?n.t resolve host|failure in name resolution|name or service not known|no such host|ENOTFOUND|EAI_AGAIN|` +
	`dns error|network is unreachable|failed to connect to|connection timed out|i/o timeout).*$`

// checkBuild makes the target a package in dir, unless it is one, and names that in the launch options.
func (t *trial) checkBuild(ctx context.Context, target, dir string) report.Check {
	if registry.IsPackage(target) {
		t.Launch.Package = target
		pkg, release, err := registry.Open(ctx, target, registry.LogProgress(t.Launch.Log))
		if err == nil {
			defer release()
			err = pkg.Verify(ctx)
		} else if strings.HasPrefix(target, registry.Scheme) {
			return unjudged(err)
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
	options.Source, options.Output, options.Progress = target, filepath.Join(dir, "package"), convert.LogProgress{Log: options.Log}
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
