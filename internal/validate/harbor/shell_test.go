package harbor

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"

	"github.com/openenvvm/openenvvm/internal/convert/task"
)

// endlessTar is a sandbox whose tar floods, and whose other commands succeed.
type endlessTar struct{ flood }

func (e *endlessTar) Exec(ctx context.Context, c Command) (int, error) {
	if !slices.ContainsFunc(c.Words, func(word string) bool { return strings.HasPrefix(word, "tar ") }) {
		return 0, nil
	}
	return e.flood.Exec(ctx, c)
}

// smallDisk is a sandbox whose commands fail after 1 MiB of input.
type smallDisk struct{ Sandbox }

func (smallDisk) Exec(_ context.Context, c Command) (int, error) {
	_, err := io.CopyN(io.Discard, c.Stdin, 1<<20)
	fmt.Fprintln(c.Stderr, "No space left on device")
	return 2, err
}

func TestAnImageCannotFillTheHostsDiskWithAnArtifact(t *testing.T) {
	image := &endlessTar{}
	err := (&shell{Sandbox: image}).copyArtifact(t.Context(), task.Artifact{Path: "/app"}, &shell{Sandbox: smallDisk{}})
	if err == nil || !strings.Contains(err.Error(), "No space left") || image.printed > 1<<20 {
		t.Errorf("took %d bytes, and gave %v", image.printed, err)
	}
}
