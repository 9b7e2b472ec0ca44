package convert

import (
	"cmp"
	"context"
	"fmt"
	"path/filepath"
	"strings"

	"github.com/openenvvm/openenvvm/internal/convert/source"
	"github.com/openenvvm/openenvvm/internal/convert/task"
	"github.com/openenvvm/openenvvm/internal/docker"
	"github.com/openenvvm/openenvvm/internal/openenv"
)

// obtainTask returns the image of the task that was fetched.
func (c *conversion) obtainTask(ctx context.Context) (_ *docker.Image, err error) {
	if c.task, err = task.Read(c.tree.Dir); err != nil {
		return nil, err
	}
	c.manifest, c.NoServer = c.task.Manifest, true
	if c.source.Kind != source.Folder && c.tree.Dir == c.tree.Root {
		c.meta.EnvName = c.source.Name()
	}
	c.meta.EnvName = cmp.Or(c.meta.EnvName, filepath.Base(c.tree.Dir))
	if len(c.task.Unset) > 0 {
		c.Log.Warnf("The task takes %s from the host. A package holds no such values, so give them to run or pool with -e, or to a session as env", strings.Join(c.task.Unset, ", "))
	}
	dir, inside := c.inTree(c.tree.Dir, task.EnvironmentDir)
	if inside && openenv.FindFile(dir, "docker-compose.yaml", "docker-compose.yml") != "" {
		c.Log.Warn("The task's compose file is not read, so its other services do not run")
	}
	if c.task.Image != "" && c.Dockerfile == "" {
		if c.source, err = source.Parse("docker:" + c.BaseImages.Replace(c.task.Image)); err != nil {
			return nil, fmt.Errorf("the task's docker_image: %w", err)
		}
		return c.obtainImage(ctx)
	}
	if c.Dockerfile == "" {
		if !inside || openenv.FindFile(dir, "Dockerfile") == "" {
			return nil, fmt.Errorf("the task %s has neither %s/Dockerfile nor a docker_image; give it one", c.meta.EnvName, task.EnvironmentDir)
		}
		// Its tests and its solution lie beside that folder, and must stay out of the build.
		c.tree.Dir, c.tree.Root = dir, dir
	}
	r, err := c.findRecipe()
	if err != nil {
		return nil, err
	}
	return c.connectAndBuild(ctx, r)
}
