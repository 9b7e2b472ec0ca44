package convert

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/convert/oci"
	"github.com/openenvvm/openenvvm/internal/docker"
	"github.com/openenvvm/openenvvm/internal/rootfs"
	"github.com/openenvvm/openenvvm/internal/store/cache"
)

// layersKey says how a package's layers were written, so that another can share them.
var layersKey = fmt.Sprint("layers-", rootfs.Revision)

// write makes a member's package from the files that the set shares.
func (s *set) write(ctx context.Context, m *member) error {
	machine := m.describe(m.image)
	m.meta.RootfsKey, m.meta.Files = layersKey, map[string]bundle.File{}
	if err := s.addKernel(ctx, m); err != nil {
		return err
	}
	if err := s.addLayers(ctx, m); err != nil {
		return fmt.Errorf("writing its disks: %w", err)
	}
	return m.draft.Commit(ctx, m.meta, machine)
}

func (s *set) addKernel(ctx context.Context, m *member) error {
	dir := filepath.Join(s.files.dir, m.meta.Arch)
	prepare, _ := s.kernels.LoadOrStore(m.meta.Arch, sync.OnceValues(func() (map[string]bundle.File, error) { return m.prepareKernel(ctx, dir) }))
	files, err := prepare.(func() (map[string]bundle.File, error))()
	for name, file := range files {
		if err == nil {
			m.meta.Files[name], err = s.files.place(ctx, cache.Key(file), m.draft.Path(name), func(path string) error { return os.Rename(filepath.Join(dir, name), path) })
		}
	}
	return err
}

// prepareKernel writes the kernel and any modules into a new folder.
func (c *conversion) prepareKernel(ctx context.Context, dir string) (map[string]bundle.File, error) {
	if err := os.Mkdir(dir, 0o700); err != nil {
		return nil, err
	}
	if err := c.writeKernel(ctx, dir); err != nil {
		return nil, err
	}
	files := map[string]bundle.File{}
	for _, name := range []string{bundle.KernelFile, bundle.ModulesFile} {
		if file, err := bundle.Describe(ctx, filepath.Join(dir, name)); err == nil {
			files[name] = file
		} else if !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
	}
	return files, nil
}

func (s *set) addLayers(ctx context.Context, m *member) (err error) {
	digests := m.image.Layers
	open := sync.OnceValues(func() ([]rootfs.Layer, error) { return m.openLayers(ctx) })
	runs := s.sharing.cut(digests)
	m.meta.Layers = split(digests, runs)
	for i, r := range runs {
		name := bundle.LayerFile(i)
		m.meta.Files[name], err = s.files.place(ctx, r.key(digests), m.draft.Path(name), func(path string) error {
			layers, err := open()
			if err != nil {
				return err
			}
			contents, err := rootfs.WriteLayers(ctx, path, layers[:r.end], r.first)
			if err != nil {
				return err
			}
			s.pythonLibs.Store(cache.Key(digests[:r.end]), contents.PythonLibs)
			if r.first > 0 {
				return nil
			}
			return checkPrograms(m.image, contents)
		})
		if err != nil {
			return err
		}
	}
	if libs, known := s.pythonLibs.Load(cache.Key(digests)); known {
		m.meta.PythonLibs = libs.([]string)
		return nil
	}
	layers, err := open()
	if err != nil {
		return err
	}
	contents, err := rootfs.Survey(ctx, layers)
	m.meta.PythonLibs = contents.PythonLibs
	return err
}

// openLayers reaches the image again, which was let go of after its build.
func (m *member) openLayers(ctx context.Context) (_ []rootfs.Layer, err error) {
	if !m.fromEngine {
		_, err = m.readImage(ctx)
	} else if m.engine, err = docker.Connect(ctx); err == nil {
		m.stored, err = oci.Save(ctx, m.engine, m.image, m.draft.TempDir())
	}
	if err != nil {
		return nil, err
	} else if !slices.Equal(m.stored.Layers, m.image.Layers) {
		return nil, errors.New("its image has changed meanwhile; convert it again")
	}
	return m.stored.OpenLayers()
}
