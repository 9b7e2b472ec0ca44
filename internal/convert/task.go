package convert

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/openenvvm/openenvvm/internal/convert/source"
	"github.com/openenvvm/openenvvm/internal/convert/task"
	"github.com/openenvvm/openenvvm/internal/docker"
)

// obtainTask returns the image of one environment of the task that was fetched.
func (c *conversion) obtainTask(ctx context.Context) (*docker.Image, error) {
	whole, err := task.Read(c.tree.Dir)
	if err != nil {
		return nil, err
	}
	c.task = whole.Environments()[cmp.Or(c.taskPart, task.EnvironmentDir)]
	c.manifest, c.NoServer = c.task.Manifest, true
	if limit := whole.NetworkLimit(c.task.Dir); !limit.Restricted && c.manifest.Network.Restricted || len(limit.AllowedHosts) > len(c.manifest.Network.AllowedHosts) {
		c.meta.EgressLimit = cmp.Or(c.egress(limit), "public")
	}
	if c.source.Kind != source.Folder && c.tree.Dir == c.tree.Root {
		c.meta.EnvName = cmp.Or(c.meta.EnvName, c.source.Name())
	}
	c.meta.EnvName = cmp.Or(c.meta.EnvName, filepath.Base(c.tree.Dir))
	// A package is passed on, so it must not hold this host's values, nor read those of the next.
	_, unset := c.task.Env.Resolve(nil)
	unset = slices.Concat(unset, c.task.Service.FromHost)
	if len(unset) > 0 {
		c.Log.Warnf("The task takes %s from the host. A package holds no such values, so give them to run or pool with -e, or to a session as env", strings.Join(unset, ", "))
	}

	if c.Dockerfile == "" {
		image, err := c.locateTaskImage()
		if err != nil {
			return nil, err
		} else if image != "" {
			if c.source, err = source.Parse("docker:" + c.BaseImages.Replace(image)); err != nil {
				return nil, fmt.Errorf("the task's docker_image: %w", err)
			}
			return c.obtainImage(ctx)
		}
	}
	args := map[string]string{}
	maps.Copy(args, c.task.Service.BuildArgs)
	maps.Copy(args, c.BuildArgs)
	c.BuildArgs = args
	r, err := c.findRecipe()
	if err != nil {
		return nil, err
	}
	return c.connectAndBuild(ctx, r)
}

// locateTaskImage returns the name of the environment's image, or else sets its Dockerfile and its context.
func (c *conversion) locateTaskImage() (image string, err error) {
	service := c.task.Service
	context, inside := c.inTree(c.tree.Dir, filepath.Join(c.task.Dir, service.Context))
	dockerfile := filepath.Join(context, cmp.Or(service.Dockerfile, "Dockerfile"))
	buildable := inside && source.Within(c.tree.Dir, context) && exists(dockerfile, "")
	switch {
	case buildable && (c.task.Image == "" || c.ForceBuild):
		// Its tests and its solution lie beside the context, and must stay out of the build.
		c.Dockerfile, c.Context = dockerfile, cmp.Or(c.Context, context)
		return "", nil
	case c.task.Image+service.Image == "":
		return "", fmt.Errorf("the task %s has neither %s/Dockerfile nor a docker_image; give it one", c.meta.EnvName, c.task.Dir)
	}
	return cmp.Or(c.task.Image, service.Image), nil
}
