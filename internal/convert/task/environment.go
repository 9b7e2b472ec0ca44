package task

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/docker/go-units"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/openenv"
)

// defaultMemoryMiB is what most tasks ask for. A container of a task that does not say has no limit, but a VM needs a size.
const defaultMemoryMiB = 2048

// Environment is where an agent or a separate verifier runs.
type Environment struct {
	// Dir is the folder of its Dockerfile or its compose file, from the task's and with slashes.
	Dir string
	// Image, if not empty, is used in place of the Dockerfile.
	Image      string
	WorkingDir string
	// Manifest has the size and the network, as an OpenEnv environment would state them.
	Manifest    openenv.Manifest
	Env         Variables
	Healthcheck *bundle.Healthcheck
	// Service is zero if there is no compose file.
	Service Service
}

// IsUploaded reports that its folder defines no image, and is instead copied to the working folder at each start.
func (e Environment) IsUploaded(taskDir string) bool {
	return e.Dir == EnvironmentDir && !definesImage(filepath.Join(taskDir, e.Dir))
}

func definesImage(dir string) bool {
	return openenv.FindFile(dir, "Dockerfile", composeFile) != ""
}

type environmentTable struct {
	networkKeys
	DockerImage string            `toml:"docker_image"`
	CPUs        any               `toml:"cpus"`
	MemoryMB    any               `toml:"memory_mb"`
	Memory      any               `toml:"memory"`
	StorageMB   any               `toml:"storage_mb"`
	Storage     any               `toml:"storage"`
	GPUs        int               `toml:"gpus"`
	OS          string            `toml:"os"`
	Workdir     string            `toml:"workdir"`
	Env         Variables         `toml:"env"`
	Healthcheck *healthcheckTable `toml:"healthcheck"`
}

func (t environmentTable) read(taskDir, dir string) (Environment, error) {
	e := Environment{Dir: dir, Image: t.DockerImage, WorkingDir: t.Workdir, Env: t.Env, Healthcheck: t.Healthcheck.read(), Manifest: openenv.Manifest{GPUs: t.GPUs}}
	var errs [6]error
	e.Manifest.VCPUs, errs[0] = amount("cpus", t.CPUs)
	e.Manifest.MemoryMiB, errs[1] = amount("memory_mb", either(t.MemoryMB, t.Memory))
	e.Manifest.DiskMiB, errs[2] = amount("storage_mb", either(t.StorageMB, t.Storage))
	e.Manifest.Network, errs[3] = t.networkOr(openenv.Network{})
	e.Service, errs[4] = readCompose(filepath.Join(taskDir, dir))
	if t.OS != "" && !strings.EqualFold(t.OS, "linux") {
		errs[5] = fmt.Errorf("its os is %q, and microVMs run Linux only", t.OS)
	}
	e.Manifest.MemoryMiB = cmp.Or(e.Manifest.MemoryMiB, defaultMemoryMiB)
	if e.Service.Offline {
		e.Manifest.Network = openenv.Network{Restricted: true}
	}
	return e, errors.Join(errors.Join(errs[:]...), t.Env.check())
}

type healthcheckTable struct {
	Command     string  `toml:"command"`
	Interval    float64 `toml:"interval_sec"`
	Timeout     float64 `toml:"timeout_sec"`
	StartPeriod float64 `toml:"start_period_sec"`
	Retries     int     `toml:"retries"`
}

// read fills in Harbor's defaults.
func (t *healthcheckTable) read() *bundle.Healthcheck {
	if t == nil {
		return nil
	}
	return &bundle.Healthcheck{
		Command: []string{"bash", "-c", t.Command}, Interval: cmp.Or(t.Interval, 5), Timeout: cmp.Or(t.Timeout, 30), StartPeriod: t.StartPeriod, Retries: cmp.Or(t.Retries, 3),
	}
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
