//go:build linux

package machinetest

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/launch"
	"github.com/openenvvm/openenvvm/internal/pool/checkpoint"
	"github.com/openenvvm/openenvvm/internal/pool/machine"
	"github.com/openenvvm/openenvvm/internal/vm"
)

// Default implements [machine.Catalogue].
func (s *Source) Default() machine.Source {
	if s.Packages != nil {
		return nil
	}
	return s
}

// Names implements [machine.Catalogue].
func (s *Source) Names() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.Packages == nil {
		return []string{"fake"}
	}
	return slices.Sorted(maps.Keys(s.Packages))
}

// SetPackage adds or replaces a package.
func (s *Source) SetPackage(name string, version int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.Packages[name] = version
}

// Find implements [machine.Catalogue].
func (s *Source) Find(r launch.Request) (machine.Source, error) {
	if s.Packages == nil && r.Package == "" {
		r.Package = "fake"
	}
	if !slices.Contains(s.Names(), r.Package) {
		return nil, &machine.UnknownError{Name: r.Package}
	} else if s.Packages == nil && r.IsPlain() {
		return s, nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	info := s.Info()
	info.Request, info.NoServer, info.Key = r, strings.HasPrefix(r.Package, "task"), fmt.Sprint(r.Package, "@", s.Packages[r.Package])
	if !r.IsPlain() {
		info.Key += fmt.Sprint(r)
	}
	return &packageSource{s, info}, nil
}

// OpenPackages returns the keys of the sources that have started a machine, and have not been closed.
func (s *Source) OpenPackages() (keys []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for source := range s.open {
		keys = append(keys, source.info.Key)
	}
	slices.Sort(keys)
	return keys
}

type packageSource struct {
	*Source
	info machine.Info
}

func (s *packageSource) Info() machine.Info { return s.info }

func (s *packageSource) First(ctx context.Context, output vm.Output) (machine.Machine, error) {
	if err := s.before("open "+s.info.Request.Package, 0); err != nil {
		return nil, err
	} else if s.info.Request.Package == "broken" {
		return nil, machine.Broken("broken", errors.New("its disk is damaged"))
	}
	s.mu.Lock()
	s.open[s] = true
	s.mu.Unlock()
	return s.Next(ctx, false, output)
}

func (s *packageSource) Next(ctx context.Context, _ bool, output vm.Output) (machine.Machine, error) {
	if !slices.Contains(s.OpenPackages(), s.info.Key) {
		s.t.Errorf("%s started a machine while it was not open", s.info.Key)
	}
	return s.start(ctx, "start", saved{Package: s.info.Key}, output)
}

func (s *packageSource) Checkpoints(_ context.Context, all *checkpoint.Store) (*checkpoint.Store, error) {
	return all.For(&bundle.Bundle{Dir: s.info.Key}, vm.Compatibility{"the package": s.info.Key}, s.info.Request), nil
}

func (s *packageSource) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.open, s)
	return nil
}
