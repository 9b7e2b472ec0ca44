package rootfs

import (
	"archive/tar"
	"bufio"
	"errors"
	"io"
	"path"
	"slices"
	"strings"
	"time"
)

// What Docker adds to a container, which a guest makes for itself, and the
// folders whose times that changes.
var (
	containerFiles   = []string{"/.dockerenv", "/etc/hostname", "/etc/hosts", "/etc/mtab", "/etc/resolv.conf"}
	containerFolders = []string{"/", "/dev", "/etc", "/proc", "/run", "/sys"}
)

// WriteExported is WriteRoot for the tar of "docker export", which it reads
// once and stores nowhere. It takes from listing what that tar has lost, and leaves out the names in omit.
func WriteExported(file string, exported io.Reader, listing Listing, omit []string) (Contents, error) {
	t, found := newTree(), programs{}
	err := WriteTar(file, func(to io.Writer) error {
		in, out, buffer := tar.NewReader(bufio.NewReaderSize(exported, 1<<20)), tar.NewWriter(to), make([]byte, 256<<10)
		for {
			header, err := in.Next()
			if errors.Is(err, io.EOF) {
				return out.Close()
			} else if err != nil {
				return err
			}
			name := cleanName(header.Name)
			if slices.Contains(containerFiles, name) || slices.Contains(omit, name) || strings.HasPrefix(name, "/dev/") {
				continue
			}
			t.note(name, header.Typeflag == tar.TypeDir)
			if err := out.WriteHeader(exportedHeader(name, header, listing)); err != nil {
				return err
			}
			if err := found.copyContent(out, header, in, buffer); err != nil {
				return err
			}
		}
	})
	return survey(t, found), err
}

func exportedHeader(name string, in *tar.Header, listing Listing) *tar.Header {
	if slices.Contains(containerFolders, name) {
		in.ModTime = time.Unix(0, 0)
		return Header(name, in)
	}
	return listing.header(name, in)
}

// note adds a name whose origin does not matter.
func (t *tree) note(name string, isDir bool) {
	if dir, base := path.Split(name); isDir {
		t.makeParents(name, 0)
	} else {
		t.makeParents(dir, 0).dir.children[strings.Clone(base)] = &node{}
	}
}
