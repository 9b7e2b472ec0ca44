//go:build linux

package firecracker

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"

	sdk "github.com/firecracker-microvm/firecracker-go-sdk"
	"github.com/firecracker-microvm/firecracker-go-sdk/client"
	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"
	"github.com/firecracker-microvm/firecracker-go-sdk/client/operations"
	openapi "github.com/go-openapi/runtime/client"

	"github.com/openenvvm/openenvvm/internal/text/shell"
	"github.com/openenvvm/openenvvm/internal/vm/vmm"
)

// machine is a [vmm.Machine].
type machine struct {
	*vmm.Process
	engine    *Firecracker
	dir       *os.File
	transport *http.Transport
	api       operations.ClientIface
}

func (f *Firecracker) start(config vmm.Config, configure func(*machine) error) (vmm.Machine, error) {
	dir, err := os.Open(config.Dir)
	if err != nil {
		return nil, err
	}
	config.Console = watchConsole(config)
	process, err := f.launch(config, "--api-sock", socketFile, "--level", "Error")
	if err != nil {
		return nil, errors.Join(err, dir.Close())
	}
	m := &machine{Process: process, engine: f, dir: dir}
	m.transport = &http.Transport{DialContext: m.dial}
	m.api = client.New(openapi.NewWithClient(client.DefaultHost, client.DefaultBasePath, client.DefaultSchemes, &http.Client{Transport: m.transport}), nil).Operations
	if err := configure(m); err != nil {
		m.Close()
		return nil, describe(err)
	}
	f.checkFilter.Do(func() {
		if hasNoFilter(m.PID()) {
			config.Warn(f.Path + ` has an empty seccomp filter, as a build for glibc does; run "` + shell.Self("doctor", "--install") + `" for a release`)
		}
	})
	return m, nil
}

func (m *machine) Pause(ctx context.Context) error { return m.setState(ctx, models.VMStatePaused) }

func (m *machine) Resume(ctx context.Context) error { return m.setState(ctx, models.VMStateResumed) }

func (m *machine) setState(ctx context.Context, state string) error {
	_, err := m.api.PatchVM(operations.NewPatchVMParamsWithContext(ctx).WithBody(&models.VM{State: &state}))
	return describe(err)
}

func (m *machine) Save(ctx context.Context) error {
	_, err := m.api.CreateSnapshot(operations.NewCreateSnapshotParamsWithContext(ctx).WithBody(&models.SnapshotCreateParams{
		SnapshotPath: sdk.String(vmm.StateFile), MemFilePath: sdk.String(vmm.MemoryFile),
	}))
	return describe(err)
}

func (m *machine) Close() {
	m.Process.Close()
	m.transport.CloseIdleConnections()
	_ = m.dir.Close()
}

// describe takes Firecracker's own words out of the client's error.
func describe(err error) error {
	var fault interface{ GetPayload() *models.Error }
	switch {
	case err == nil:
		return nil
	case errors.As(err, &fault) && fault.GetPayload() != nil:
		return fmt.Errorf("firecracker: %s", fault.GetPayload().FaultMessage)
	}
	return fmt.Errorf("firecracker: %w", err)
}
