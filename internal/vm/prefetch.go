//go:build linux

package vm

import (
	"os"
	"path/filepath"

	"github.com/openenvvm/openenvvm/internal/host/memory"
	"github.com/openenvvm/openenvvm/internal/store/snapshot"
	"github.com/openenvvm/openenvvm/internal/vm/vmm"
)

// workingSetFile lists the pages of a warm snapshot that a guest had touched by the end of its first reset.
const workingSetFile = snapshot.HintPrefix + "working-set"

// RecordWorkingSet comes after a reset. The first VM of a warm snapshot to get there tells which pages to prefetch
// for the others. Using a session's own reset spares the environment one that nobody asked for.
func (v *VM) RecordWorkingSet() {
	if v.warmDir == "" || v.template.hasWorkingSet.Swap(true) {
		return
	}
	path := filepath.Join(v.warmDir, workingSetFile)
	if _, err := os.Stat(path); err == nil {
		return
	}
	mapped, err := v.mapped()
	var pages []byte
	if err == nil {
		pages, err = mapped.WorkingSet()
	}
	if err == nil && v.life.Err() == nil {
		err = os.WriteFile(path, pages, 0o600)
	}
	if err != nil {
		v.template.config.Log.Debugf("The pages to prefetch were not recorded: %v", err)
	}
}

// Prefetch reads the working set of the warm snapshot in dir, if it has one, into the page cache. The guest would
// otherwise wait for the disk at one page after another. Once is enough, since VMs then keep those pages in use.
func (t *Template) Prefetch(dir string) {
	t.background.Go(func() {
		pages, err := os.ReadFile(filepath.Join(dir, workingSetFile))
		if err != nil {
			return
		}
		if file, err := os.Open(filepath.Join(dir, vmm.MemoryFile)); err == nil {
			defer file.Close()
			memory.Prefetch(file, pages)
		}
	})
}
