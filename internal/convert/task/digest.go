package task

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/openenvvm/openenvvm/internal/openenv"
)

// Revision rises when more of a task comes to be read, so that its package is made again.
const Revision = 1

// Digest changes whenever the part of a task does that an environment's package is made from. Times do not count, since a checkout sets them.
func Digest(dir string, e Environment) (string, error) {
	hash := sha256.New()
	if err := hashFile(hash, openenv.FindFile(dir, ConfigFile)); err != nil {
		return "", err
	}
	root := filepath.Join(dir, e.Dir)
	if e.Service.Context != "" && !filepath.IsLocal(e.Service.Context) {
		root = dir // a context may be anywhere in the task
	}
	root += string(filepath.Separator) // which follows a link
	err := filepath.Walk(root, func(path string, info fs.FileInfo, err error) error {
		if path == root && errors.Is(err, fs.ErrNotExist) {
			return nil
		} else if err != nil {
			return err
		}
		relative, _ := filepath.Rel(root, path) // it is below root
		target, _ := os.Readlink(path)
		fmt.Fprintf(hash, "%q %v %q\n", filepath.ToSlash(relative), info.Mode(), target)
		// A Dockerfile is read through a link.
		if info.Mode().IsRegular() || relative == "Dockerfile" {
			return hashFile(hash, path)
		}
		return nil
	})
	return fmt.Sprintf("%x", hash.Sum(nil)), err
}

func hashFile(hash io.Writer, path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	size, err := io.Copy(hash, file)
	fmt.Fprintln(hash, size)
	return err
}
