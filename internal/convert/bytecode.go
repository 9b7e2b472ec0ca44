package convert

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"path"
	"strings"

	"github.com/openenvvm/openenvvm/internal/docker"
)

//go:embed bytecode.py
var bytecodeScript []byte

// The cache mount is named for the environment: a shared one would let one
// image plant code in another.
const bytecodeDockerfile = `FROM %[1]s
USER 0
RUN --mount=type=cache,id=%[1]s,target=/run/openenvvm-bytecode \
    --mount=type=bind,source=bytecode.py,target=/run/openenvvm-bytecode.py \
    ["/bin/sh", "-c", "for p in python3 python; do command -v $p >/dev/null && exec $p -I -S -B /run/openenvvm-bytecode.py /; done; true"]
`

// plainMarker is repeated in bytecode.py, which makes it if "docker export" would lose nothing.
const plainMarker = "/run/openenvvm-plain"

// bytecodeLeftovers are what the step may leave beside the bytecode.
var bytecodeLeftovers = []string{plainMarker, "/run/openenvvm-bytecode", "/run/openenvvm-bytecode.py"}

// compileBytecode returns an image that has one more layer than the one tagged
// tag, with its Python files compiled. Without that, start-up takes twice as
// long and the first boot fills the scratch disk that every clone copies.
// If the step cannot run, as in an image with no shell, it returns nothing.
func (c *conversion) compileBytecode(ctx context.Context, tag string) (*docker.Image, error) {
	id, err := c.engine.Build(ctx, docker.Build{
		Dockerfile: fmt.Appendf(nil, bytecodeDockerfile, tag),
		Files:      map[string][]byte{"bytecode.py": bytecodeScript},
		Tag:        tag + "-bytecode",
		Network:    "none",
		Platform:   "linux/" + c.meta.Arch,
		Progress:   outputOnly{c.Progress},
	})
	var failed *docker.BuildError
	if errors.As(err, &failed) {
		c.bytecodeFailure = failed
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	return c.engine.Inspect(ctx, id)
}

// isBytecode picks what is taken from the layer of compiled files. The rest of
// it would only change the times of the image's folders.
func isBytecode(name string) bool {
	const folder = "__pycache__"
	return path.Base(name) == folder || path.Base(path.Dir(name)) == folder && strings.HasSuffix(name, ".pyc")
}

// outputOnly hides the steps of a build that the user did not write.
type outputOnly struct{ docker.Progress }

func (outputOnly) Detail(string) {}
