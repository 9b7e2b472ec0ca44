package convert

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/openenvvm/openenvvm/internal/openenv"
)

// recipe is where an environment's image comes from.
type recipe struct {
	// dir is the environment's folder, and context the one that COPY reads.
	dir, context string
	dockerfile   string
}

func findRecipe(source string) (recipe, error) {
	info, err := os.Stat(source)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return recipe{}, fmt.Errorf("there is no folder %s; give the folder of an OpenEnv environment", source)
	case err != nil:
		return recipe{}, err
	case !info.IsDir():
		return recipe{}, fmt.Errorf("%s is a file; give the folder of an OpenEnv environment", source)
	}
	dir, err := filepath.Abs(source)
	if err == nil {
		dir, err = filepath.EvalSymlinks(dir)
	}
	if err != nil {
		return recipe{}, err
	}
	// The root's comes first, as it does for a Space and for "docker build".
	dockerfile := cmp.Or(openenv.FindFile(source, "Dockerfile"), openenv.FindFile(filepath.Join(source, "server"), "Dockerfile"))
	if dockerfile == "" {
		return recipe{}, fmt.Errorf("%s has nothing to build: Dockerfile and server/Dockerfile are both missing; give the folder of an OpenEnv environment", source)
	}
	return recipe{dir: dir, context: dir, dockerfile: dockerfile}, nil
}
