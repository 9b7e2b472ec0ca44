package convert

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/store/digest"
)

// sharedFiles has the one copy of each file that the packages of a set have in common. They get hard links
// to it, so each package is whole by itself. It is safe for concurrent use.
type sharedFiles struct {
	dir string

	mu    sync.Mutex
	files map[string]*sharedFile
}

type sharedFile struct {
	mu sync.Mutex
	// holders are packages from an earlier conversion that may have the file, under its name there.
	holders []holder
	made    *bundle.File
}

type holder struct {
	pkg  *bundle.Bundle
	name string
}

func (s *sharedFiles) entry(key string) *sharedFile {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.files[key] == nil {
		s.files[key] = &sharedFile{}
	}
	return s.files[key]
}

// offer comes before any call of place.
func (s *sharedFiles) offer(key string, pkg *bundle.Bundle, name string) {
	f := s.entry(key)
	f.holders = append(f.holders, holder{pkg, name})
}

// place puts the file with a key at path. It calls write only if no package has the file yet.
func (s *sharedFiles) place(ctx context.Context, key, path string, write func(path string) error) (bundle.File, error) {
	f, own := s.entry(key), filepath.Join(s.dir, key)
	f.mu.Lock()
	defer f.mu.Unlock()
	for ; f.made == nil && len(f.holders) > 0; f.holders = f.holders[1:] {
		// The package may be replaced meanwhile, so it is the link that is checked.
		h := f.holders[0]
		if want := h.pkg.Metadata.Files[h.name]; digest.Link(h.pkg.Path(h.name), own) == nil && bundle.IsIntact(ctx, own, want) {
			f.made = &want
		} else {
			_ = os.Remove(own) // it need not be there
		}
	}
	if f.made == nil {
		if err := write(own); err != nil {
			return bundle.File{}, errors.Join(err, os.RemoveAll(own))
		}
		made, err := bundle.Describe(ctx, own)
		if err != nil {
			return made, errors.Join(err, os.Remove(own))
		}
		f.made = &made
	}
	if digest.Link(own, path) == nil {
		return *f.made, nil
	}
	// The file system has no hard links, or this file has all that it allows.
	if err := copyFile(path, own); err != nil {
		return bundle.File{}, fmt.Errorf("copying a shared disk: %w", err)
	}
	return *f.made, nil
}

func copyFile(to, from string) error {
	in, err := os.Open(from)
	if err != nil {
		return err
	}
	defer in.Close()
	out, err := os.Create(to)
	if err != nil {
		return err
	}
	_, err = io.Copy(out, in)
	return errors.Join(err, out.Sync(), out.Close())
}
