package sparse

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// EachExtent visits the parts of a file that lie between its holes.
func EachExtent(file *os.File, visit func(start, end int64) error) error {
	for end := int64(0); ; {
		start, err := file.Seek(end, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			return nil
		} else if err != nil {
			return err
		}
		if end, err = file.Seek(start, unix.SEEK_HOLE); err != nil {
			return err
		}
		if err := visit(start, end); err != nil {
			return err
		}
	}
}
