//go:build !linux

package registry

import (
	"context"
	"fmt"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/text/shell"
)

// Open reads the package in a folder. The cache of packages is Linux's alone.
func Open(_ context.Context, target string, _ Progress) (_ *bundle.Bundle, release func(), err error) {
	if IsReference(target) {
		return nil, nil, fmt.Errorf(`on this system, fetch the package first with "%s"`, shell.Self("pull", target, "-o", "pulled"+bundle.Extension))
	}
	pkg, err := bundle.Open(target)
	return pkg, func() {}, err
}
