// Package archive copies files between a host and a guest as a tar, by the rules of "docker cp".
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
	"strings"
)

// Pack writes a file or a folder under its own name. A path that ends in "/." stands for the folder's content.
func Pack(to io.Writer, source string) error {
	return pack(to, source, func(*tar.Header, fs.FileInfo) {})
}

// pack lets edit change each header before it is written.
func pack(to io.Writer, source string, edit func(*tar.Header, fs.FileInfo)) error {
	top, out := topOf(source), tar.NewWriter(to)
	err := filepath.Walk(source, func(file string, info fs.FileInfo, err error) error {
		if err != nil || !isCopied(info.Mode()) {
			return err
		}
		link, _ := os.Readlink(file)
		header, err := tar.FileInfoHeader(info, link)
		if err != nil {
			return err
		}
		relative, _ := filepath.Rel(source, file) // it is below source
		header.Name = path.Join(top, filepath.ToSlash(relative))
		edit(header, info)
		if err := out.WriteHeader(header); err != nil || header.Typeflag != tar.TypeReg {
			return err
		}
		content, err := os.Open(file)
		if err != nil {
			return err
		}
		defer content.Close()
		if _, err := io.CopyN(out, content, info.Size()); err != nil {
			return fmt.Errorf("reading %s: %w", file, err)
		}
		return nil
	})
	if err != nil {
		return err
	}
	return out.Close()
}

func topOf(source string) string {
	if top := filepath.Base(source); top != ".." && top != string(filepath.Separator) {
		return top
	}
	return "."
}

// isCopied leaves out sockets, pipes and devices, which would lead nowhere.
func isCopied(mode fs.FileMode) bool {
	return mode.IsRegular() || mode.IsDir() || mode&fs.ModeSymlink != 0
}

// Unpack writes a tar into the folder target, or as target if that is no folder.
// Whatever the tar says, nothing outside target changes and no file is setuid.
// If source is not empty, the tar may hold only what Pack would make of that.
// It returns the paths that it made or replaced.
func Unpack(from io.Reader, source, target string) (written []string, err error) {
	in := tar.NewReader(from)
	header, err := in.Next()
	if err != nil {
		return nil, fmt.Errorf("reading the files: %w", err)
	}
	dir, top, rename := target, path.Clean(header.Name), ""
	if source != "" {
		top, rename = topOf(source), topOf(source)
	}
	if info, err := os.Stat(target); err != nil || !info.IsDir() {
		if isDir := header.Typeflag == tar.TypeDir; isDir && err == nil {
			return nil, fmt.Errorf("%s is a file, and a folder cannot be copied onto it", target)
		} else if !isDir && os.IsPathSeparator(target[len(target)-1]) {
			return nil, fmt.Errorf("there is no folder %s; make it first", target)
		}
		dir, rename = filepath.Dir(filepath.Clean(target)), filepath.Base(target)
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return nil, err
	}
	defer root.Close()
	for ; err == nil; header, err = in.Next() {
		name := path.Clean(header.Name)
		if rename != "" {
			below, err := filepath.Rel(top, name)
			if err != nil || !filepath.IsLocal(below) {
				return written, fmt.Errorf("%q is not part of %q", name, top)
			}
			name = filepath.Join(rename, below)
		}
		if made, err := unpackEntry(root, name, header, in); err != nil {
			return written, err
		} else if made {
			written = append(written, filepath.Join(dir, name))
		}
	}
	if errors.Is(err, io.EOF) {
		return written, nil
	}
	return written, fmt.Errorf("reading the files: %w", err)
}

func unpackEntry(root *os.Root, name string, header *tar.Header, content io.Reader) (made bool, err error) {
	if !filepath.IsLocal(name) {
		return false, fmt.Errorf("the name %q leads out of the folder", name)
	}
	// A link could lead from the copy to a file beside it, which the root alone would allow.
	for parent := filepath.Dir(name); parent != "."; parent = filepath.Dir(parent) {
		if info, err := root.Lstat(parent); err == nil && !info.IsDir() {
			return false, fmt.Errorf("%q is below something that is not a folder", name)
		}
	}
	mode := header.FileInfo().Mode()
	old, missing := root.Lstat(name)
	switch {
	case !isCopied(mode) || header.Typeflag == tar.TypeLink || missing == nil && old.IsDir() && mode.IsDir():
		return false, nil
	case missing == nil && old.IsDir():
		return false, fmt.Errorf("%s is a folder, and a file cannot be copied onto it", name)
	case mode.IsDir():
		return true, root.MkdirAll(name, mode.Perm()|0o700)
	}
	// What is there stays until its replacement is whole.
	partial := filepath.Join(filepath.Dir(name), ".openenvvm-partial-"+strings.ToLower(rand.Text()))
	defer root.Remove(partial) //nolint:errcheck // it is gone if all went well
	if err := root.MkdirAll(filepath.Dir(name), 0o755); err != nil {
		return false, err
	}
	if mode.IsRegular() {
		err = writeFile(root, partial, header, content)
	} else {
		err = root.Symlink(header.Linkname, partial)
	}
	if err == nil {
		err = root.Rename(partial, name)
	}
	return err == nil, err
}

func writeFile(root *os.Root, name string, header *tar.Header, content io.Reader) error {
	file, err := root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, header.FileInfo().Mode().Perm())
	if err != nil {
		return err
	}
	_, err = io.Copy(file, content)
	return errors.Join(err, file.Close(), root.Chtimes(name, header.ModTime, header.ModTime))
}
