package convert

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"path"
	"strings"

	"github.com/openenvvm/openenvvm/internal/docker"
	"github.com/openenvvm/openenvvm/internal/guest/agent"
	"github.com/openenvvm/openenvvm/internal/store/cache"
)

//go:embed bytecode.py
var bytecodeScript []byte

//go:embed listing.py
var listingScript []byte

// findPython sets $p in a shell. An image may have a Python that is not on its PATH, as uv's is not.
const findPython = `p=$(command -v python3 || command -v python || find / -xdev -path '*/bin/python3' 2>/dev/null | head -n 1); ` +
	`[ -n "$p" ] || { echo 'no Python was found' >&2; exit 1; }; `

// The cache mount is named for the environment: a shared one would let one
// image plant code in another.
const bytecodeDockerfile = `FROM %s
USER 0
RUN --mount=type=cache,id=%s,target=/run/openenvvm-bytecode \
    --mount=type=bind,source=bytecode.py,target=/run/openenvvm-bytecode.py \
    --mount=type=bind,source=listing.py,target=/run/openenvvm-listing.py \
    %s
`

// listingFile is where the step leaves what listing.py prints.
const listingFile = "/run/openenvvm-listing"

// bytecodeLeftovers are what the step may leave beside the bytecode.
var bytecodeLeftovers = []string{listingFile, "/run/openenvvm-listing.py", "/run/openenvvm-bytecode", "/run/openenvvm-bytecode.py"}

// compileInEngine returns an image that has one more layer than base, with its
// Python files compiled. Without that, start-up takes twice as long and the
// first boot fills the scratch disk that every clone copies.
// If the step cannot run, as in an image with no shell, it returns nothing.
func (c *conversion) compileInEngine(ctx context.Context, base *docker.Image) (*docker.Image, error) {
	tag, command := c.tag(), execForm("/bin/sh", "-c", findPython+
		`"$p" -I -S -B /run/openenvvm-listing.py >`+listingFile+` && exec "$p" -I -S -B /run/openenvvm-bytecode.py /`)
	compiled, err := c.engine.Build(ctx, docker.Build{
		Dockerfile: fmt.Appendf(nil, bytecodeDockerfile, tag, cache.Key(tag), command),
		Files:      map[string][]byte{"bytecode.py": bytecodeScript, "listing.py": listingScript},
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
	if !compiled.Extends(base) {
		return nil, fmt.Errorf("the engine built on another image than %.19s; if that is being converted elsewhere too, try again", base.Config.ID)
	}
	return compiled, nil
}

// isBytecode picks what is taken from the layer of compiled files. The rest of
// it would only change the times of the image's folders.
func isBytecode(name string) bool {
	const folder = "__pycache__"
	return path.Base(name) == folder || path.Base(path.Dir(name)) == folder && strings.HasSuffix(name, ".pyc") ||
		strings.Contains(name+"/", "/"+agent.BytecodeDir+"/")
}

// outputOnly hides the steps of a build that the user did not write.
type outputOnly struct{ docker.Progress }

func (outputOnly) Detail(string) {}
