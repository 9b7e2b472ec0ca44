package rootfs

import (
	"archive/tar"
	"debug/elf"
	"encoding/binary"
	"errors"
	"io"
)

// programs counts an image's programs by the CPU that runs them, as GOARCH spells it.
type programs map[string]int

// copyContent copies a file, and counts it if it is a program.
func (p programs) copyContent(to io.Writer, header *tar.Header, content io.Reader, buffer []byte) error {
	const machineAt = 18
	if header.Mode&0o111 != 0 && header.Size >= machineAt+2 {
		start := buffer[:machineAt+2]
		_, readErr := io.ReadFull(content, start)
		if _, err := to.Write(start); readErr != nil || err != nil {
			return errors.Join(readErr, err)
		}
		if string(start[:len(elf.ELFMAG)]) == elf.ELFMAG {
			p[archOf(elf.Machine(binary.LittleEndian.Uint16(start[machineAt:])))]++
		}
	}
	_, err := io.CopyBuffer(to, content, buffer)
	return err
}

func archOf(machine elf.Machine) string {
	switch machine {
	case elf.EM_X86_64, elf.EM_386:
		return "amd64"
	case elf.EM_AARCH64, elf.EM_ARM:
		return "arm64"
	}
	return "another CPU"
}
