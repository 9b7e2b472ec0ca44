package task

import (
	"os"
	"path/filepath"
	"strings"

	"github.com/openenvvm/openenvvm/internal/openenv"
)

// IsTask reports whether a folder is a task. One that has OpenEnv's manifest too is an environment.
func IsTask(dir string) bool {
	return openenv.FindFile(dir, ConfigFile) != "" && openenv.FindFile(dir, "openenv.yaml", "openenv.yml") == ""
}

// maxDepth is how far below a folder its tasks may be.
const maxDepth = 4

// Find returns the tasks below a folder, by the names of their packages. It is
// empty for a folder that is itself a task or an environment.
func Find(dir string) map[string]string {
	if IsTask(dir) || openenv.FindFile(dir, "openenv.yaml", "openenv.yml", "Dockerfile", "Containerfile") != "" || openenv.FindFile(filepath.Join(dir, "server"), "Dockerfile") != "" {
		return nil
	}
	found := below(dir, maxDepth)
	count, tasks := map[string]int{}, map[string]string{}
	for _, path := range found {
		count[filepath.Base(path)]++
	}
	for _, path := range found {
		name := filepath.Base(path)
		if count[name] > 1 {
			relative, _ := filepath.Rel(dir, path) // it is below dir
			name = strings.ReplaceAll(relative, string(filepath.Separator), "__")
		}
		tasks[name] = path
	}
	return tasks
}

func below(dir string, depth int) (tasks []string) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		switch path := filepath.Join(dir, entry.Name()); {
		case strings.HasPrefix(entry.Name(), ".") || entry.Type().IsRegular():
		case IsTask(path):
			tasks = append(tasks, path)
		case depth > 1 && entry.IsDir() && entry.Name() != "node_modules":
			tasks = append(tasks, below(path, depth-1)...)
		}
	}
	return tasks
}

// PackageName names the package of the environment in one of a task's folders.
func PackageName(task, dir string) string {
	if dir == EnvironmentDir {
		return task
	}
	return task + "__" + strings.ReplaceAll(dir, "/", "__")
}
