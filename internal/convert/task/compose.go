package task

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/google/shlex"
	"go.yaml.in/yaml/v3"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/openenv"
	"github.com/openenvvm/openenvvm/internal/text/textfile"
)

const composeFile, mainService = "docker-compose.yaml", "main"

// Service is what a compose file says of its one service. Zero fields are left to the image.
type Service struct {
	// Context is from the compose file's folder, and Dockerfile from the context.
	Context, Dockerfile string
	BuildArgs           map[string]string
	Image               string

	// Env leaves out the host's values, since a package is passed on. FromHost names the variables that lack one.
	Env                 map[string]string
	FromHost            []string
	Entrypoint, Command []string
	WorkingDir, User    string
	Offline             bool

	healthcheck *composeHealthcheck
}

type composeService struct {
	Build       composeBuild        `yaml:"build"`
	Image       string              `yaml:"image"`
	Environment composeMapping      `yaml:"environment"`
	Entrypoint  composeWords        `yaml:"entrypoint"`
	Command     composeWords        `yaml:"command"`
	WorkingDir  string              `yaml:"working_dir"`
	User        string              `yaml:"user"`
	NetworkMode string              `yaml:"network_mode"`
	Healthcheck *composeHealthcheck `yaml:"healthcheck"`
	Volumes     []any               `yaml:"volumes"`
	Deploy      any                 `yaml:"deploy"`
	Others      map[string]any      `yaml:",inline"`
}

// harmlessKeys change nothing that a task can rely on in a VM of its own.
var harmlessKeys = strings.Fields(`container_name cpus expose hostname init labels logging mem_limit mem_reservation networks
	platform ports pull_policy restart shm_size stdin_open stop_grace_period stop_signal tty ulimits`)

// readCompose refuses whatever it would otherwise have to leave out.
func readCompose(dir string) (s Service, err error) {
	path := openenv.FindFile(dir, composeFile)
	if path == "" {
		return s, nil
	}
	var file struct {
		Services map[string]composeService `yaml:"services"`
		Include  []any                     `yaml:"include"`
	}
	text, err := textfile.Read(path)
	if err == nil {
		err = yaml.Unmarshal(text, &file)
	}
	main := file.Services[mainService]
	delete(file.Services, mainService)
	switch {
	case err != nil:
	case len(file.Services) > 0:
		others := strings.Join(slices.Sorted(maps.Keys(file.Services)), ", ")
		err = fmt.Errorf("it has services beside main (%s), and a microVM runs only one; start them from main's ENTRYPOINT, or use Docker for this task", others)
	case len(file.Include) > 0:
		err = errors.New("it includes other compose files, which are not read; write main in this one")
	default:
		s, err = main.read()
	}
	if err != nil {
		return s, fmt.Errorf("%s: %w", filepath.Join(filepath.Base(dir), composeFile), err)
	}
	return s, nil
}

func (c composeService) read() (Service, error) {
	if refused := c.unsupported(); len(refused) > 0 {
		return Service{}, fmt.Errorf("main asks for %s, which a microVM cannot be given; leave that out, or use Docker for this task", strings.Join(refused, " and "))
	}
	s := Service{
		Context: interpolate(c.Build.Context), Dockerfile: interpolate(c.Build.Dockerfile), Image: interpolate(c.Image),
		Entrypoint: c.Entrypoint, Command: c.Command, WorkingDir: interpolate(c.WorkingDir), User: interpolate(c.User),
		Offline: c.NetworkMode == "none", healthcheck: c.Healthcheck,
	}
	s.BuildArgs, _ = c.Build.Args.resolve()
	s.Env, s.FromHost = c.Environment.resolve()
	if slices.Equal(s.Command, []string{"sh", "-c", "sleep infinity"}) {
		s.Command = nil // it only keeps a container alive
	}
	return s, nil
}

func (c composeService) unsupported() (refused []string) {
	for _, key := range slices.Sorted(maps.Keys(c.Others)) {
		if c.Others[key] != false && !slices.Contains(harmlessKeys, key) && !strings.HasPrefix(key, "x-") {
			refused = append(refused, key)
		}
	}
	for _, key := range slices.Sorted(maps.Keys(c.Build.Others)) {
		refused = append(refused, "build."+key)
	}
	for _, volume := range c.Volumes {
		// Older tasks mount Harbor's logs, which are copied instead.
		if text := fmt.Sprint(volume); !strings.Contains(text, "_LOGS_PATH") && !strings.Contains(text, "_ARTIFACTS_PATH") {
			refused = append(refused, fmt.Sprintf("the volume %q", text))
		}
	}
	if strings.Contains(fmt.Sprint(c.Deploy), "devices:") {
		refused = append(refused, "a GPU or another device")
	}
	if !slices.Contains([]string{"", "none", "bridge"}, c.NetworkMode) {
		refused = append(refused, fmt.Sprintf("the network_mode %q", c.NetworkMode))
	}
	return refused
}

// Apply returns an image's configuration with the service's changes.
func (s Service) Apply(image bundle.Image) bundle.Image {
	image.WorkingDir, image.User = cmp.Or(s.WorkingDir, image.WorkingDir), cmp.Or(s.User, image.User)
	if s.Entrypoint != nil {
		image.Entrypoint = s.Entrypoint
	}
	if h := s.healthcheck; h != nil && (h.Disable || h.Test != nil) {
		image.Healthcheck = image.NewHealthcheck(h.test(), h.Interval, h.Timeout, h.StartPeriod, h.Retries)
	}
	return image
}

type composeHealthcheck struct {
	Test        any           `yaml:"test"`
	Interval    time.Duration `yaml:"interval"`
	Timeout     time.Duration `yaml:"timeout"`
	StartPeriod time.Duration `yaml:"start_period"`
	Retries     int           `yaml:"retries"`
	Disable     bool          `yaml:"disable"`
}

// test returns the test as an image's configuration has it.
func (h composeHealthcheck) test() (words []string) {
	if h.Disable {
		return nil
	}
	list, isList := h.Test.([]any)
	if !isList {
		list = []any{"CMD-SHELL", h.Test}
	}
	for _, word := range list {
		words = append(words, interpolate(fmt.Sprint(word)))
	}
	return words
}

// composeBuild is written as a context alone, or as a table.
type composeBuild struct {
	Context    string         `yaml:"context"`
	Dockerfile string         `yaml:"dockerfile"`
	Args       composeMapping `yaml:"args"`
	Others     map[string]any `yaml:",inline"`
}

func (b *composeBuild) UnmarshalYAML(node *yaml.Node) error {
	if node.Kind == yaml.ScalarNode {
		return node.Decode(&b.Context)
	}
	type table composeBuild
	return node.Decode((*table)(b))
}

// composeWords is written as a list, or as one line that is split as a shell would.
type composeWords []string

func (w *composeWords) UnmarshalYAML(node *yaml.Node) (err error) {
	words := []string{}
	if node.Kind == yaml.ScalarNode {
		words, err = shlex.Split(node.Value)
	} else {
		err = node.Decode(&words)
	}
	for i, word := range words {
		words[i] = interpolate(word)
	}
	*w = words
	return err
}

// composeMapping is written as a table, or as a list of NAME=VALUE. A name with no value takes the host's.
type composeMapping map[string]*string

func (m *composeMapping) UnmarshalYAML(node *yaml.Node) error {
	if node.Kind != yaml.SequenceNode {
		return node.Decode((*map[string]*string)(m))
	}
	var entries []string
	err := node.Decode(&entries)
	*m = composeMapping{}
	for _, entry := range entries {
		name, value, given := strings.Cut(entry, "=")
		(*m)[name] = nil
		if given {
			(*m)[name] = &value
		}
	}
	return err
}

func (m composeMapping) resolve() (values map[string]string, fromHost []string) {
	values = map[string]string{}
	for _, name := range slices.Sorted(maps.Keys(m)) {
		if text := m[name]; text == nil || strings.HasPrefix(*text, "$") && !strings.Contains(*text, "-") && interpolate(*text) == "" {
			fromHost = append(fromHost, name)
		} else {
			values[name] = interpolate(*text)
		}
	}
	return values, fromHost
}

// interpolate gives each of the host's variables its default, or else nothing.
func interpolate(text string) string {
	return os.Expand(text, func(reference string) string {
		switch _, fallback, _ := strings.Cut(reference, "-"); {
		case reference == "$":
			return "$"
		case reference == "CONTEXT_DIR": // which Harbor sets
			return "."
		case strings.Contains(reference, "?"):
			return ""
		default:
			return fallback
		}
	})
}
