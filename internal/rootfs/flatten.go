package rootfs

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
)

// Layer is one layer of an image.
type Layer struct {
	// Open returns the layer as a plain tar. It is called twice, and the first
	// pass skips all content if the reader can seek.
	Open func() (io.ReadCloser, error)
	// Keep, if set, chooses the entries to apply by their absolute names.
	Keep func(name string) bool
}

// scan reads the layers' headers, lowest layer first.
func scan(ctx context.Context, layers []Layer) (*tree, error) {
	t := newTree()
	err := eachEntry(ctx, layers, func(header *tar.Header, from origin, _ io.Reader) error {
		if keep := layers[from.layer].Keep; keep != nil && !keep(cleanName(header.Name)) {
			return nil
		}
		return t.apply(header, from)
	})
	return t, err
}

// flatten writes the tree as one tar in which each name appears once: folders
// first, then files in the order that the layers hold them, so that the layers
// are read straight through.
func flatten(ctx context.Context, t *tree, layers []Layer, to io.Writer) error {
	out := tar.NewWriter(to)
	names := map[origin][]string{}
	err := t.root.walk("/", func(name string, n *node) error {
		if n.dir == nil {
			names[n.origin] = append(names[n.origin], name)
			return nil
		}
		return out.WriteHeader(Header(name, n.dir.header))
	})
	if err != nil {
		return err
	}

	buffer := make([]byte, 256<<10)
	err = eachEntry(ctx, layers, func(header *tar.Header, from origin, content io.Reader) error {
		links := names[from]
		if len(links) == 0 {
			return nil
		}
		delete(names, from)
		if err := out.WriteHeader(Header(links[0], header)); err != nil {
			return err
		}
		if _, err := io.CopyBuffer(out, content, buffer); err != nil {
			return err
		}
		for _, name := range links[1:] {
			if err := out.WriteHeader(&tar.Header{Typeflag: tar.TypeLink, Name: name, Linkname: links[0]}); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	return out.Close()
}

type entryFunc func(header *tar.Header, from origin, content io.Reader) error

func eachEntry(ctx context.Context, layers []Layer, visit entryFunc) error {
	for i, layer := range layers {
		if err := eachEntryOf(ctx, layer, int32(i), visit); err != nil {
			return fmt.Errorf("layer %d: %w", i+1, err)
		}
	}
	return nil
}

func eachEntryOf(ctx context.Context, layer Layer, index int32, visit entryFunc) error {
	stream, err := layer.Open()
	if err != nil {
		return err
	}
	defer stream.Close()
	in := tar.NewReader(stream)
	for entry := int32(0); ctx.Err() == nil; entry++ {
		header, err := in.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := visit(header, origin{index, entry}, in); err != nil {
			return err
		}
	}
	return context.Cause(ctx)
}
