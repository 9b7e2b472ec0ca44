package kernel

import (
	"bytes"
	"compress/gzip"
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/klauspost/compress/zstd"
	"github.com/ulikunitz/xz"
)

// MaxSize is the size of the largest kernel accepted, debug symbols included.
const MaxSize = 1 << 30

// Bootable returns a kernel in the form that a VMM loads directly: an ELF file
// on amd64, which it unpacks from a bzImage, and an Image file on arm64.
func Bootable(image []byte, arch string) ([]byte, error) {
	if arch == "arm64" {
		if !hasAt(image, 0x38, "ARM\x64") {
			return nil, errors.New("it is not an uncompressed arm64 kernel Image")
		}
		return image, nil
	}
	if hasAt(image, 0x202, "HdrS") {
		var err error
		if image, err = unpackBzImage(image); err != nil {
			return nil, fmt.Errorf("unpacking the bzImage: %w", err)
		}
	}
	file, err := elf.NewFile(bytes.NewReader(image))
	if err != nil || file.Machine != elf.EM_X86_64 || file.Section(".init.text") == nil {
		return nil, errors.New("it is not a whole x86-64 Linux kernel (an ELF vmlinux, or a bzImage)")
	}
	return image, nil
}

// unpackBzImage follows the kernel's Documentation/arch/x86/boot.rst.
func unpackBzImage(image []byte) ([]byte, error) {
	const setupSectors, payloadOffset, payloadLength = 0x1f1, 0x248, 0x24c
	if len(image) < payloadLength+4 {
		return nil, io.ErrUnexpectedEOF
	}
	start := (int(image[setupSectors])+1)*512 + int(binary.LittleEndian.Uint32(image[payloadOffset:]))
	end := start + int(binary.LittleEndian.Uint32(image[payloadLength:]))
	if end > len(image) || end-start < 4 {
		return nil, io.ErrUnexpectedEOF
	}
	payload := image[start:end]
	size := binary.LittleEndian.Uint32(payload[len(payload)-4:])
	if size > MaxSize {
		return nil, fmt.Errorf("it is over the limit of %d MiB", MaxSize>>20)
	}

	var reader io.Reader
	var err error
	switch packed := bytes.NewReader(payload[:len(payload)-4]); {
	case hasAt(payload, 0, "\x28\xb5\x2f\xfd"):
		var decoder *zstd.Decoder
		if decoder, err = zstd.NewReader(packed); err == nil {
			defer decoder.Close()
		}
		reader = decoder
	case hasAt(payload, 0, "\x1f\x8b"):
		reader, err = gzip.NewReader(bytes.NewReader(payload)) // the size is gzip's own trailer
	case hasAt(payload, 0, "\xfd7zXZ"):
		reader, err = xz.NewReader(packed)
	default:
		err = errors.New("its compression is not supported")
	}
	if err == nil {
		image = make([]byte, size)
		_, err = io.ReadFull(reader, image)
	}
	if err != nil {
		return nil, fmt.Errorf("%w; pass the vmlinux from the kernel's build instead", err)
	}
	return image, nil
}

func hasAt(data []byte, offset int, magic string) bool {
	return len(data) >= offset && bytes.HasPrefix(data[offset:], []byte(magic))
}
