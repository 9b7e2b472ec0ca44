package convert

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/cache"
	"github.com/openenvvm/openenvvm/internal/docker"
)

// buildImage builds the recipe. The tag keeps Docker from pruning the image,
// and is the same each time, so that old builds do not pile up under new names.
func (c *conversion) buildImage(ctx context.Context, r recipe) (tag string, _ *docker.Image, err error) {
	build := c.baseBuild()
	build.Context, build.Exclude = r.context, c.ownFiles(r.context)
	build.Tag = fmt.Sprintf("openenvvm/%s:%.12s", repositoryName(c.meta.EnvName), cache.Key(r.dir, c.draft.Output()))
	if build.Dockerfile, err = os.ReadFile(r.dockerfile); err != nil {
		return "", nil, err
	}
	if build.Dockerfile, err = c.BaseImages.Rewrite(build.Dockerfile, c.BuildArgs); err != nil {
		return "", nil, fmt.Errorf("reading %s: %w", r.dockerfile, err)
	}
	if build.Ignore, err = os.ReadFile(r.dockerfile + ".dockerignore"); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return "", nil, err
	}

	id, err := c.engine.Build(ctx, build)
	if err != nil {
		return "", nil, fmt.Errorf("building %s: %w%s", r.dockerfile, err, buildRemedy(err))
	}
	image, err := c.engine.Inspect(ctx, id)
	return build.Tag, image, err
}

// baseBuild has the settings of every build that may use the network.
func (c *conversion) baseBuild() docker.Build {
	return docker.Build{Args: c.BuildArgs, Network: c.BuildNetwork, Platform: c.Platform, Progress: c.Progress}
}

// ownFiles returns patterns for the package and its draft, should they lie in
// the context. Otherwise each package would be built into the next.
func (c *conversion) ownFiles(context string) []string {
	output := c.draft.Output()
	if parent, err := filepath.EvalSymlinks(filepath.Dir(output)); err == nil {
		output = filepath.Join(parent, filepath.Base(output))
	}
	relative, err := filepath.Rel(context, output)
	if err != nil || !filepath.IsLocal(relative) {
		return nil
	}
	literal := strings.NewReplacer("*", "[*]", "?", "[?]", "[", "[[]", "!", "?").Replace(relative)
	return []string{literal, filepath.Join(filepath.Dir(literal), bundle.DraftPrefix+"*")}
}

func repositoryName(name string) string {
	words := regexp.MustCompile(`[a-z0-9]{1,40}`).FindAllString(strings.ToLower(name), 4)
	if len(words) == 0 {
		return "env"
	}
	return strings.Join(words, "-")
}

// buildRemedy returns advice to follow a failed build.
func buildRemedy(err error) string {
	var failed *docker.BuildError
	switch {
	case !errors.As(err, &failed):
		return ""
	case strings.Contains(failed.Message+failed.Output, "o space left on device"):
		return "\nDocker's disk is full; free some, for instance with \"docker builder prune\"."
	case strings.Contains(failed.Step, "load metadata for"), strings.Contains(failed.Step, "resolve image config"):
		return "\nCheck the image's name and \"docker login\", or replace the image with --base-image."
	case strings.Contains(failed.Message, "network bridge not found"):
		return "\nThis engine has no bridge network; pass --build-network host."
	}
	return "\nFix the step and convert again; the steps before it are cached."
}
