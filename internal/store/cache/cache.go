// Package cache locates the folder for what can be made again: kernels,
// snapshots, verified digests and the files of running VMs.
package cache

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
)

// Variable names the environment variable that moves the cache.
const Variable = "OPENENVVM_CACHE"

// systemRoot is the cache of root, unless it is moved.
const systemRoot = "/var/cache/openenvvm"

// Dir returns the named part of the cache, and creates it for its owner alone.
// Each user has a subfolder, so that convert and "sudo run" can share one root.
func Dir(part string) (string, error) {
	dir, err := root()
	if err == nil {
		err = os.MkdirAll(dir, 0o755)
	}
	if err == nil {
		dir = filepath.Join(dir, userFolder(), part)
		err = os.MkdirAll(dir, 0o700)
	}
	if err != nil {
		return "", fmt.Errorf("cannot use the cache folder: %w; set %s to a folder that you can write to", err, Variable)
	}
	return dir, nil
}

// Path is like Dir, and creates nothing.
func Path(part string) (string, error) {
	dir, err := root()
	return filepath.Join(dir, userFolder(), part), err
}

func userFolder() string { return fmt.Sprintf("uid%d", os.Geteuid()) }

func root() (string, error) {
	if dir := os.Getenv(Variable); dir != "" {
		return filepath.Abs(dir)
	}
	// Under sudo, HOME may still be the user's, who could not delete root's files.
	if runtime.GOOS == "linux" && os.Geteuid() == 0 {
		return systemRoot, nil
	}
	dir, err := os.UserCacheDir()
	return filepath.Join(dir, "openenvvm"), err
}

// Key names a cache entry after the values that decide its content. They must
// be plain data.
func Key(values ...any) string {
	hash := sha256.New()
	if err := json.NewEncoder(hash).Encode(values); err != nil {
		panic(err)
	}
	return hex.EncodeToString(hash.Sum(nil)[:16])
}
