package dockerfile

import (
	"bytes"
	"slices"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/parser"
)

// Inputs returns the paths that a Dockerfile copies from its context, and that
// must therefore be there. Patterns and variables are left out.
func Inputs(dockerfile []byte) (paths []string) {
	parsed, err := parser.Parse(bytes.NewReader(dockerfile))
	if err != nil {
		return nil // the engine will report it
	}
	for _, node := range parsed.AST.Children {
		copies := strings.EqualFold(node.Value, "copy") || strings.EqualFold(node.Value, "add")
		if !copies || slices.ContainsFunc(node.Flags, func(flag string) bool { return strings.HasPrefix(flag, "--from") }) {
			continue
		}
		// The last word is the destination.
		for word := node.Next; word != nil && word.Next != nil; word = word.Next {
			if !strings.ContainsAny(word.Value, "$*?[<:") {
				paths = append(paths, strings.Trim(word.Value, `"'`))
			}
		}
	}
	return paths
}
