package bundle

import "github.com/openenvvm/openenvvm/internal/store/cache"

// Version returns a digest that changes with the package's files, command or size. For format 1.0, which states
// no digests, it is comparable only between packages that have not been verified.
func (b *Bundle) Version() string { return cache.Key(b.Metadata, b.Machine) }
