package cache

import "os"

// Divert makes dir the whole process's cache until undo is called. It is for work that must
// neither use, evict nor leave an entry, and beside which nothing else uses the cache.
func Divert(dir string) (undo func()) {
	before := os.Getenv(Variable)
	set := func(value string) { _ = os.Setenv(Variable, value) } // only a NUL could make it fail
	set(dir)
	return func() { set(before) }
}
