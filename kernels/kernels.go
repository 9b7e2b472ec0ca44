// Package kernels holds the recipes for guest kernels. No kernel binary is kept here.
package kernels

import _ "embed"

// DebianKey is the public key that signs Debian 12's security archive, from Debian's debian-archive-keyring.
// Its fingerprint is 05AB 9034 0C0C 5E79 7F44 A8C8 254C F3B5 AEC0 A8F0.
//
//go:embed debian-security.asc
var DebianKey []byte

// Debian is the Dockerfile that obtains the default kernel where only a build can reach a mirror.
//
//go:embed debian.Dockerfile
var Debian []byte
