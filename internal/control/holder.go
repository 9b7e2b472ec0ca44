//go:build linux

package control

import (
	"encoding/hex"
	"encoding/json"
	"path/filepath"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/store/cache"
)

// Holder is a run or a pool that has one package open, and so goes on serving it if it is replaced.
// A pool usually runs as root and convert does not, so every user can read this.
type Holder struct {
	ID, URL string
	Kind    Kind
	// Place and Version are digests of the package's path and of its contents.
	Place, Version string
	ByRoot         bool `json:"-"`
}

func placeOf(dir string) string {
	if target, err := filepath.EvalSymlinks(dir); err == nil {
		dir = target
	}
	return cache.Key(dir)
}

// Hold tells every user that item serves pkg, until withdraw is called.
func Hold(item Item, pkg *bundle.Bundle) (withdraw func()) {
	text, _ := json.Marshal(Holder{ID: item.ID, URL: item.URL, Kind: item.Kind, Place: placeOf(pkg.Dir), Version: pkg.Version()}) // plain data cannot fail
	withdraw, err := cache.PostPresence(item.ID, text)
	if err != nil {
		return func() {} // only a warning depends on it
	}
	return withdraw
}

// Outdated returns those that serve an earlier package from the place of pkg.
func Outdated(pkg *bundle.Bundle) (holders []Holder) {
	for _, presence := range cache.Presences() {
		h := Holder{ByRoot: presence.ByRoot}
		if json.Unmarshal(presence.Text, &h) != nil || h.Place != placeOf(pkg.Dir) || h.Version == pkg.Version() {
			continue
		}
		// The id goes into a suggested command, and another user wrote it.
		if _, err := hex.DecodeString(h.ID); err == nil && h.ID != "" {
			holders = append(holders, h)
		}
	}
	return holders
}
