//go:build linux

package firecracker

import (
	"context"
	"errors"
	"net/http"
	"os"

	"github.com/openenvvm/openenvvm/internal/text/shell"
	"github.com/openenvvm/openenvvm/internal/vm/vmm"
)

// machine is a [vmm.Machine].
type machine struct {
	*vmm.Process
	engine *Firecracker
	dir    *os.File
	api    api
	warn   func(string)
}

func (f *Firecracker) start(config vmm.Config) (*machine, error) {
	dir, err := os.Open(config.Dir)
	if err != nil {
		return nil, err
	}
	config.Console = watchConsole(config)
	process, err := f.launch(config, "--api-sock", socketFile, "--level", "Error")
	if err != nil {
		return nil, errors.Join(err, dir.Close())
	}
	m := &machine{Process: process, engine: f, dir: dir, warn: config.Warn}
	m.api.dial = m.dial
	return m, nil
}

func (m *machine) Load(ctx context.Context, prepare func() error) error {
	if err := m.api.put(ctx, "/snapshot/load", object{"snapshot_path": vmm.StateFile, "mem_file_path": vmm.MemoryFile}); err != nil {
		return err
	}
	if err := prepare(); err != nil {
		return err
	}
	if err := m.Resume(ctx); err != nil {
		return err
	}
	m.checkFilter()
	return nil
}

func (m *machine) checkFilter() {
	m.engine.checkFilter.Do(func() {
		if hasNoFilter(m.PID()) {
			m.warn(m.engine.Path + ` has an empty seccomp filter, as a build for glibc does; run "` + shell.Self("doctor", "--install") + `" for a release`)
		}
	})
}

func (m *machine) Pause(ctx context.Context) error { return m.setState(ctx, "Paused") }

func (m *machine) Resume(ctx context.Context) error { return m.setState(ctx, "Resumed") }

func (m *machine) setState(ctx context.Context, state string) error {
	return m.api.call(ctx, http.MethodPatch, "/vm", object{"state": state})
}

func (m *machine) Save(ctx context.Context) error {
	return m.api.put(ctx, "/snapshot/create", object{"snapshot_path": vmm.StateFile, "mem_file_path": vmm.MemoryFile})
}

func (m *machine) Close() {
	m.Process.Close()
	m.api.close()
	_ = m.dir.Close()
}
