package archive

import (
	"archive/tar"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"
)

// PackFolder writes what a folder holds, with its hard links.
func PackFolder(to io.Writer, dir string) error {
	firstNames := map[[2]uint64]string{}
	return pack(to, dir+"/.", func(header *tar.Header, info fs.FileInfo) {
		stat := info.Sys().(*syscall.Stat_t)
		if header.Typeflag != tar.TypeReg || stat.Nlink < 2 {
			return
		}
		if file := [2]uint64{stat.Dev, stat.Ino}; firstNames[file] == "" {
			firstNames[file] = header.Name
		} else {
			header.Typeflag, header.Linkname, header.Size = tar.TypeLink, firstNames[file], 0
		}
	})
}

// Owner gets the files and the folders that are made.
type Owner struct{ UID, GID int }

const modeBits = fs.ModePerm | fs.ModeSetuid | fs.ModeSetgid | fs.ModeSticky

// MakeFolder makes dir and any that are missing above it.
func (o Owner) MakeFolder(dir string) error {
	if info, err := os.Stat(dir); err == nil && !info.IsDir() {
		return fmt.Errorf("%s is not a folder", dir)
	} else if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := o.MakeFolder(filepath.Dir(dir)); err != nil {
		return err
	}
	if err := os.Mkdir(dir, 0o755); errors.Is(err, fs.ErrExist) {
		return nil // another request has just made it
	} else if err != nil {
		return err
	}
	return os.Chown(dir, o.UID, o.GID)
}

// WriteFile writes a file whole or not at all. One that is there keeps its owner, and its mode unless one is given.
func (o Owner) WriteFile(file string, content io.Reader, mode *uint32) error {
	if target, err := filepath.EvalSymlinks(file); err == nil {
		file = target
	}
	if err := o.MakeFolder(filepath.Dir(file)); err != nil {
		return err
	}
	header := &tar.Header{Typeflag: tar.TypeReg, Mode: 0o644}
	if old, err := os.Stat(file); err == nil && !old.Mode().IsRegular() {
		return fmt.Errorf("%s is there, and is not a plain file", file)
	} else if err == nil {
		stat := old.Sys().(*syscall.Stat_t)
		header.Mode, o = int64(stat.Mode&0o7777), Owner{int(stat.Uid), int(stat.Gid)}
	}
	if mode != nil {
		header.Mode = int64(*mode)
	}
	root, err := os.OpenRoot(filepath.Dir(file))
	if err != nil {
		return err
	}
	defer root.Close()
	return o.replace(root, filepath.Base(file), header, content)
}

// Extract writes a tar into a folder, with its modes, times and links. Nothing outside the folder changes.
func (o Owner) Extract(from io.Reader, dir string) error {
	if err := o.MakeFolder(dir); err != nil {
		return err
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	for in := tar.NewReader(from); ; {
		header, err := in.Next()
		if errors.Is(err, io.EOF) {
			// A sender that breaks off between two files leaves a tar that looks whole.
			_, err = io.Copy(io.Discard, from)
			return err
		} else if err != nil {
			return fmt.Errorf("reading the tar: %w", err)
		}
		if err := o.extractEntry(root, path.Clean(header.Name), header, in); err != nil {
			return err
		}
	}
}

func (o Owner) extractEntry(root *os.Root, name string, header *tar.Header, content io.Reader) error {
	switch {
	case !filepath.IsLocal(name):
		return fmt.Errorf("the name %q leads out of the folder", name)
	case name == "." || !slices.Contains([]byte{tar.TypeDir, tar.TypeReg, tar.TypeGNUSparse, tar.TypeSymlink, tar.TypeLink}, header.Typeflag):
		return nil // the folder keeps its own mode, as /tmp must
	}
	if err := o.makeBelow(root, path.Dir(name), 0o755); err != nil {
		return err
	}
	if header.Typeflag == tar.TypeDir {
		return o.makeBelow(root, name, header.FileInfo().Mode()&modeBits)
	}
	return o.replace(root, name, header, content)
}

// makeBelow leaves a folder that is there as it is.
func (o Owner) makeBelow(root *os.Root, name string, mode fs.FileMode) error {
	if info, err := root.Stat(name); err == nil && !info.IsDir() {
		return fmt.Errorf("%s is a file, and a folder cannot be written onto it", name)
	} else if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := o.makeBelow(root, path.Dir(name), 0o755); err != nil {
		return err
	}
	return errors.Join(root.Mkdir(name, 0o700), root.Chown(name, o.UID, o.GID), root.Chmod(name, mode))
}

// replace keeps what is there until its replacement is whole.
func (o Owner) replace(root *os.Root, name string, header *tar.Header, content io.Reader) (err error) {
	partial := path.Join(path.Dir(name), ".openenvvm-partial-"+strings.ToLower(rand.Text()))
	defer root.Remove(partial) //nolint:errcheck // it is gone if all went well
	switch header.Typeflag {
	case tar.TypeLink:
		err = root.Link(path.Clean(header.Linkname), partial)
	case tar.TypeSymlink:
		err = errors.Join(root.Symlink(header.Linkname, partial), root.Lchown(partial, o.UID, o.GID))
	default:
		var file *os.File
		if file, err = root.OpenFile(partial, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600); err == nil {
			_, err = io.CopyBuffer(struct{ io.Writer }{file}, content, make([]byte, 64<<10))
			err = errors.Join(err, file.Chown(o.UID, o.GID), file.Chmod(header.FileInfo().Mode()&modeBits), file.Close(), root.Chtimes(partial, time.Time{}, header.ModTime))
		}
	}
	if err != nil {
		return fmt.Errorf("writing %s: %w", name, err)
	}
	return root.Rename(partial, name)
}
