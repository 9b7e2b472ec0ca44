// Package task reads the tasks of Harbor's format: a folder with a task.toml and an environment.
package task

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/docker/go-units"
	"github.com/pelletier/go-toml/v2"

	"github.com/openenvvm/openenvvm/internal/openenv"
	"github.com/openenvvm/openenvvm/internal/text/textfile"
)

// The parts of a task's folder that decide its package.
const (
	ConfigFile     = "task.toml"
	EnvironmentDir = "environment"
)

// Task is what a task.toml says of its environment.
type Task struct {
	// Image, if not empty, is used in place of the Dockerfile.
	Image      string
	WorkingDir string
	// Manifest has the size and the network, as an environment would state them.
	Manifest openenv.Manifest
	// Env is NAME=VALUE for each variable. Unset names those that are to come from the host, and have no default.
	Env, Unset []string
}

type environment struct {
	DockerImage   string         `toml:"docker_image"`
	CPUs          any            `toml:"cpus"`
	MemoryMB      any            `toml:"memory_mb"`
	Memory        any            `toml:"memory"`
	StorageMB     any            `toml:"storage_mb"`
	Storage       any            `toml:"storage"`
	GPUs          int            `toml:"gpus"`
	OS            string         `toml:"os"`
	Workdir       string         `toml:"workdir"`
	NetworkMode   string         `toml:"network_mode"`
	AllowInternet *bool          `toml:"allow_internet"`
	AllowedHosts  []string       `toml:"allowed_hosts"`
	Env           map[string]any `toml:"env"`
}

// IsTask reports whether a folder is a task. One that has OpenEnv's manifest too is an environment.
func IsTask(dir string) bool {
	return openenv.FindFile(dir, ConfigFile) != "" && openenv.FindFile(dir, "openenv.yaml", "openenv.yml") == ""
}

// Read reads the task in dir. It refuses one that it cannot understand, since that might limit its network.
func Read(dir string) (t Task, err error) {
	path := openenv.FindFile(dir, ConfigFile)
	text, err := textfile.Read(path)
	if err != nil {
		return t, err
	}
	var config struct {
		Environment environment `toml:"environment"`
	}
	if err = toml.Unmarshal(text, &config); err == nil {
		t, err = config.Environment.task()
	}
	if syntax := new(toml.DecodeError); errors.As(err, &syntax) {
		line, _ := syntax.Position()
		return t, fmt.Errorf("%s, line %d: %w; mend it", path, line, err)
	} else if err != nil {
		return t, fmt.Errorf("%s: %w", path, err)
	}
	return t, nil
}

func (e environment) task() (Task, error) {
	t := Task{Image: e.DockerImage, WorkingDir: e.Workdir, Manifest: openenv.Manifest{GPUs: e.GPUs}}
	var errs [5]error
	t.Manifest.VCPUs, errs[0] = amount("cpus", e.CPUs)
	t.Manifest.MemoryMiB, errs[1] = amount("memory_mb", either(e.MemoryMB, e.Memory))
	t.Manifest.DiskMiB, errs[2] = amount("storage_mb", either(e.StorageMB, e.Storage))
	t.Manifest.Network, errs[3] = e.network()
	if e.OS != "" && !strings.EqualFold(e.OS, "linux") {
		errs[4] = fmt.Errorf("its os is %q, and microVMs run Linux only", e.OS)
	}
	// A package is passed on, so it must not hold this host's values, nor read those of the next.
	fromHost := regexp.MustCompile(`(?s)^\$\{[^}:]+(:-(.*))?\}$`)
	for _, name := range slices.Sorted(maps.Keys(e.Env)) {
		value := fmt.Sprint(e.Env[name])
		switch match := fromHost.FindStringSubmatch(value); {
		case name == "" || strings.Contains(name, "=") || strings.Contains(name+value, "\x00"):
			return t, fmt.Errorf("the variable %q cannot be set; rename or remove it", name)
		case match == nil:
			t.Env = append(t.Env, name+"="+value)
		case match[1] != "":
			t.Env = append(t.Env, name+"="+match[2])
		default:
			t.Unset = append(t.Unset, name)
		}
	}
	return t, errors.Join(errs[:]...)
}

func either(first, second any) any {
	if first != nil {
		return first
	}
	return second
}

// amount reads a number, or a size with a unit as MiB, and rounds it up. It is zero if there is none.
func amount(key string, value any) (int, error) {
	var number float64
	switch value := value.(type) {
	case nil:
		return 0, nil
	case int64:
		number = float64(value)
	case float64:
		number = value
	case string:
		var err error
		if number, err = strconv.ParseFloat(value, 64); err != nil && key != "cpus" {
			size, _ := units.RAMInBytes(strings.TrimRight(value, "iBb"))
			number = float64(size >> 20)
		}
	}
	if !(number > 0 && number < math.MaxInt32) {
		return 0, fmt.Errorf("%s is %v; write a positive number", key, value)
	}
	return int(math.Ceil(number)), nil
}

func (e environment) network() (openenv.Network, error) {
	mode := strings.ReplaceAll(strings.ToLower(e.NetworkMode), "_", "-")
	if e.AllowInternet != nil && !*e.AllowInternet {
		mode = cmp.Or(mode, "no-network")
	}
	switch {
	case mode == "no-network":
		return openenv.Network{Restricted: true}, nil
	case mode == "allowlist", mode == "" && len(e.AllowedHosts) > 0:
		return openenv.Network{Restricted: true, AllowedHosts: e.AllowedHosts}, nil
	case mode == "", mode == "public" && len(e.AllowedHosts) == 0:
		return openenv.Network{}, nil
	}
	return openenv.Network{}, fmt.Errorf("network_mode is %q; write public, no-network, or allowlist for allowed_hosts", e.NetworkMode)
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
