//go:build !linux

package cache

import (
	"fmt"
	"io/fs"
)

// Identity returns a string that changes whenever the file is written. No VM
// runs on this system, so nothing rests on it but skipping work in convert.
func Identity(info fs.FileInfo) string {
	return fmt.Sprint(info.Name(), info.Size(), info.ModTime().UnixNano())
}
