//go:build !linux

package registry

import (
	"context"
	"errors"

	"github.com/openenvvm/openenvvm/internal/bundle"
)

// Open reads the package in a folder. The cache of packages is Linux's alone.
func Open(_ context.Context, target string, _ Progress) (_ *bundle.Bundle, release func(), err error) {
	if IsReference(target) {
		return nil, nil, errors.New(`on this system, fetch the package first with "openenvvm pull"`)
	}
	pkg, err := bundle.Open(target)
	return pkg, func() {}, err
}
