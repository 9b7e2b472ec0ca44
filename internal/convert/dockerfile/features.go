package dockerfile

import (
	"bytes"
	"slices"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/parser"
)

// buildKitFlags are those that some or all versions of Podman lack.
var buildKitFlags = []string{
	"COPY --link", "COPY --parents", "COPY --exclude", "ADD --link", "ADD --checksum", "ADD --keep-git-dir", "ADD --exclude", "ADD --unpack",
	"RUN --network", "RUN --security", "RUN --device", "RUN --mount=type=ssh",
}

// BuildKitFeatures names what a Dockerfile uses that another builder may not have.
func BuildKitFeatures(dockerfile []byte) (features []string) {
	parsed, err := parser.Parse(bytes.NewReader(dockerfile))
	if err != nil {
		return nil // the engine will report it
	}
	for _, node := range parsed.AST.Children {
		if len(node.Heredocs) > 0 {
			features = append(features, "heredocs")
		}
		for _, flag := range node.Flags {
			used := strings.ToUpper(node.Value) + " " + flag
			if at := slices.IndexFunc(buildKitFlags, func(known string) bool { return strings.HasPrefix(used, known) }); at >= 0 {
				features = append(features, buildKitFlags[at])
			}
		}
	}
	slices.Sort(features)
	return slices.Compact(features)
}
