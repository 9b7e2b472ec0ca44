//go:build !unix

package owner

import "io/fs"

func ownerOf(fs.FileInfo) int { return -1 }
