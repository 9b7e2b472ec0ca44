package convert

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"time"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/rootfs"
	"github.com/openenvvm/openenvvm/internal/store/digest"
)

//go:embed bytecode_export.py
var exportScript string

// compileCommand takes the two scripts as its arguments.
const compileCommand = `mkdir -p /run/openenvvm-bytecode && printf %s "$1" >/run/openenvvm-bytecode.py || exit; ` + findPython +
	`"$p" -I -S -B /run/openenvvm-bytecode.py / >&2 && exec "$p" -I -S -B -c "$2" /run/openenvvm-bytecode.py`

const (
	// compileTimeout allows for a large image under emulation.
	compileTimeout = time.Hour
	// maxBytecode is some twenty times that of an image with PyTorch.
	maxBytecode = 8 << 30
)

// GuestRunner runs a command in a VM of a package that has no network, and passes its output on.
type GuestRunner func(ctx context.Context, pkg string, command []string, stdout io.Writer) error

// compileInVM boots the draft's root disk, and returns the bytecode for it as a layer.
func (c *conversion) compileInVM(ctx context.Context) (rootfs.Layer, error) {
	if c.RunGuest == nil {
		return rootfs.Layer{}, errors.New("that needs an engine, or a Linux host that can run a VM")
	}
	pkg := filepath.Join(c.draft.TempDir(), "compiler")
	defer digest.RemoveAll(pkg) //nolint:errcheck // it goes with the draft
	if err := c.writeCompiler(ctx, pkg); err != nil {
		return rootfs.Layer{}, err
	}
	out, err := os.Create(filepath.Join(c.draft.TempDir(), "bytecode.tar"))
	if err != nil {
		return rootfs.Layer{}, err
	}
	ctx, cancel := context.WithTimeoutCause(ctx, compileTimeout, fmt.Errorf("it did not end within %v", compileTimeout))
	defer cancel()
	err = c.RunGuest(ctx, pkg, []string{"/bin/sh", "-c", compileCommand, "sh", string(bytecodeScript), exportScript}, &boundedWriter{out, maxBytecode})
	return rootfs.Layer{Keep: isBytecode, Open: func() (io.ReadCloser, error) { return os.Open(out.Name()) }}, errors.Join(err, out.Close())
}

// writeCompiler makes a package of the draft's files, whose main process only waits.
func (c *conversion) writeCompiler(ctx context.Context, output string) (err error) {
	draft, err := bundle.NewDraft(output, false)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, draft.Close()) }()
	for _, name := range []string{bundle.RootfsFile, bundle.KernelFile, bundle.ModulesFile} {
		if err := digest.Link(c.draft.Path(name), draft.Path(name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	// With no Python libraries named, the guest gets no reseeding hook that would be compiled too.
	meta := bundle.Metadata{EnvName: c.meta.EnvName, Arch: c.meta.Arch, Image: bundle.Image{Env: c.meta.Image.Env, Cmd: []string{"/bin/sh", "-c", "kill -STOP $$"}}}
	return draft.Commit(ctx, meta, bundle.Machine{MemoryMiB: 1024, VCPUs: min(runtime.NumCPU(), 4)})
}

type boundedWriter struct {
	io.Writer
	left int64
}

func (w *boundedWriter) Write(p []byte) (int, error) {
	w.left -= int64(len(p))
	if w.left < 0 {
		return 0, fmt.Errorf("the bytecode is over the limit of %d GiB", maxBytecode>>30)
	}
	return w.Writer.Write(p)
}
