package cache

import (
	"fmt"
	"io/fs"
	"syscall"
)

// Identity returns a string that changes whenever the file does. It includes
// the change time, which unlike the modification time cannot be set back.
func Identity(info fs.FileInfo) string {
	stat := info.Sys().(*syscall.Stat_t)
	return fmt.Sprint(stat.Dev, stat.Ino, stat.Size, stat.Ctim.Nano())
}
