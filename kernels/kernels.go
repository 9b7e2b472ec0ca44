// Package kernels holds the recipes for guest kernels. No kernel binary is kept here.
package kernels

import _ "embed"

// Debian is the Dockerfile that obtains the default kernel.
//
//go:embed debian.Dockerfile
var Debian []byte
