package main

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/docker/go-units"

	"github.com/openenvvm/openenvvm/internal/pool/checkpoint"
	"github.com/openenvvm/openenvvm/internal/pool/commands"
	"github.com/openenvvm/openenvvm/internal/pool/commit"
	"github.com/openenvvm/openenvvm/internal/pool/paused"
	"github.com/openenvvm/openenvvm/internal/pool/postmortem"
	"github.com/openenvvm/openenvvm/internal/store/blob"
	"github.com/openenvvm/openenvvm/internal/store/digest"
	"github.com/openenvvm/openenvvm/internal/store/snapshot"
	"github.com/openenvvm/openenvvm/internal/vm"
)

// cacheEntries returns the entries that can be made again, and those that cannot.
func cacheEntries() (cached, saved []snapshot.Entry, err error) {
	cached, cacheErr := snapshot.List()
	for _, e := range blob.List() {
		cached = append(cached, snapshot.Describe(e.Dir, "blob", e.Label))
	}
	failed, failedErr := postmortem.List()
	saved = slices.Concat(checkpoint.Entries(), commit.Entries(), paused.Entries())
	for _, e := range failed {
		saved = append(saved, snapshot.Describe(e.Dir, "failed", e.Environment))
	}
	return cached, saved, errors.Join(cacheErr, failedErr)
}

func listCache(asJSON bool) error {
	cached, saved, err := cacheEntries()
	if err != nil {
		return err
	} else if asJSON {
		return printJSON(append(cached, saved...))
	}
	rows := [][]string{{"ID", "KIND", "OF", "SIZE", "LAST USED"}}
	for _, e := range slices.Concat(cached, saved) {
		used := ago(e.LastUsed)
		if e.InUse {
			used = "in use"
		}
		rows = append(rows, []string{fmt.Sprintf("%.19s", e.ID), e.Kind, e.Label, units.BytesSize(float64(e.Bytes)), used})
	}
	return printTable(rows)
}

func pruneCache(a *app, all bool, unused time.Duration) error {
	entries, saved, err := cacheEntries()
	if err != nil {
		return err
	}
	if all {
		entries = append(entries, saved...)
		commands.Sweep(unused)
	}
	var count, bytes int64
	for _, e := range entries {
		if time.Since(e.LastUsed) >= unused && e.Remove() == nil {
			count, bytes = count+1, bytes+e.Bytes
		}
	}
	a.log.Infof("Removed %d entries, of %s", count, units.BytesSize(float64(bytes)))
	return errors.Join(snapshot.Sweep(), vm.Sweep(), commit.Sweep(), digest.Sweep())
}
