package cache

import (
	"cmp"
	"fmt"
	"os"

	"github.com/docker/go-units"
)

// LimitVariable names the environment variable that bounds the snapshots' size on disk, and the downloads'.
const LimitVariable = "OPENENVVM_CACHE_LIMIT"

const defaultLimit = "20GiB"

// Limit returns the size past which entries that are not in use are evicted.
func Limit() (int64, error) {
	limit, err := units.RAMInBytes(cmp.Or(os.Getenv(LimitVariable), defaultLimit))
	if err != nil {
		return 0, fmt.Errorf("%s: %w; write a size such as %s", LimitVariable, err, defaultLimit)
	}
	return limit, nil
}
