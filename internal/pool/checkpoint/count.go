//go:build linux

package checkpoint

import (
	"encoding/json"
	"sync"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/store/cache"
)

// A pool usually runs as root, and convert as a user who cannot read root's
// cache. So each user's counts of checkpoints are put where all can read them.
const censusNotice = "checkpoints.json"

// countByPackage counts this user's checkpoints by their package's contents.
func countByPackage() map[string]int {
	counts := map[string]int{}
	for _, dir := range allDirs() {
		if r, err := readRecord(dir); err == nil {
			counts[r.Contents]++
		}
	}
	return counts
}

// publishing keeps an earlier count from replacing a later one.
var publishing sync.Mutex

// Publish tells other users how many checkpoints there are now.
func Publish() {
	publishing.Lock()
	defer publishing.Unlock()
	var text []byte
	if counts := countByPackage(); len(counts) > 0 {
		text, _ = json.Marshal(counts) // plain data cannot fail
	}
	_ = cache.Post(censusNotice, text) // only a warning depends on it
}

// Count returns how many checkpoints on this host need a package's contents, whoever made them.
func Count(pkg *bundle.Bundle) int {
	contents := contentsOf(pkg)
	count := countByPackage()[contents]
	for _, text := range cache.Notices(censusNotice) {
		var theirs map[string]int
		if json.Unmarshal(text, &theirs) == nil {
			count += theirs[contents]
		}
	}
	return count
}
