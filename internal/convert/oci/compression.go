package oci

import (
	"archive/tar"
	"bufio"
	"bytes"
	"errors"
	"io"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
)

// maxWindow bounds the memory that a layer can ask of zstd. It is what zstd's own tool allows.
const maxWindow = 128 << 20

var errCompression = errors.New("its compression is not known; it must be a tar, plain or compressed with gzip or zstd")

// decompress returns a tar, however it is stored. Media types are often wrong about that.
func decompress(stored *io.SectionReader) (io.ReadCloser, error) {
	fromStart := func() *io.SectionReader { return io.NewSectionReader(stored.Outer()) }
	magic := make([]byte, 4)
	_, _ = stored.ReadAt(magic, 0)
	switch {
	case bytes.HasPrefix(magic, []byte{0x1f, 0x8b}):
		return gzip.NewReader(bufio.NewReaderSize(fromStart(), 256<<10))
	case bytes.Equal(magic, []byte{0x28, 0xb5, 0x2f, 0xfd}):
		decoder, err := zstd.NewReader(bufio.NewReaderSize(fromStart(), 256<<10), zstd.WithDecoderMaxWindow(maxWindow))
		if err != nil {
			return nil, err
		}
		return decoder.IOReadCloser(), nil
	}
	if _, err := tar.NewReader(fromStart()).Next(); errors.Is(err, tar.ErrHeader) || errors.Is(err, io.ErrUnexpectedEOF) && stored.Size() < 512 {
		return nil, errCompression
	}
	return plainTar{fromStart()}, nil
}

// plainTar lets a tar reader skip content, which io.NopCloser would prevent.
type plainTar struct{ *io.SectionReader }

func (plainTar) Close() error { return nil }
