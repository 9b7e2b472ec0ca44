//go:build linux

// Package firecracker runs guests on KVM.
//
// It uses the SDK's API client, but not its Machine: that turns seccomp off,
// polls for the socket every 10 ms, forwards signals, and shuffles the kernel's arguments.
package firecracker

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"runtime"
	"strings"
	"sync"

	sdk "github.com/firecracker-microvm/firecracker-go-sdk"
	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"
	"github.com/firecracker-microvm/firecracker-go-sdk/client/operations"

	"github.com/openenvvm/openenvvm/internal/network"
	"github.com/openenvvm/openenvvm/internal/vm/vmm"
)

// Variable names the environment variable that gives Firecracker's path.
const Variable = "OPENENVVM_FIRECRACKER"

// Firecracker is a [vmm.VMM].
type Firecracker struct {
	vmm.Binary
	// version runs the program once, and only if its version is needed.
	version func() (version, error)
	// jailer is nil if Firecracker runs without one.
	jailer      *vmm.Binary
	jail        vmm.Jail
	checkFilter sync.Once
}

// Find looks for Firecracker where Variable says, or else on PATH.
func Find() (*Firecracker, error) {
	given := os.Getenv(Variable)
	binary, err := vmm.FindBinary(cmp.Or(given, "firecracker"))
	switch {
	case err != nil && given != "":
		return nil, fmt.Errorf("%s names %s, which is not a program; set it to Firecracker's path", Variable, given)
	case err != nil:
		return nil, fmt.Errorf("firecracker is not on PATH; install it, or set %s", Variable)
	}
	f := &Firecracker{Binary: binary, version: sync.OnceValues(func() (version, error) { return readVersion(binary.Path) })}
	f.findJailer()
	return f, nil
}

// Name implements [vmm.VMM].
func (*Firecracker) Name() string { return "firecracker" }

// Emulated implements [vmm.VMM].
func (*Firecracker) Emulated() bool { return false }

// Boot implements [vmm.VMM].
func (f *Firecracker) Boot(ctx context.Context, config vmm.Config, kernelArgs []string) (vmm.Machine, error) {
	kernelArgs = append(kernelArgs, "console=ttyS0", "reboot=k")
	if runtime.GOARCH == "amd64" {
		// Probing for a keyboard takes half a second.
		kernelArgs = append(kernelArgs, "i8042.noaux", "i8042.nomux", "i8042.dumbkbd")
	}
	return f.start(config, func(m *machine) error {
		api := m.api
		size := &models.MachineConfiguration{VcpuCount: sdk.Int64(int64(config.VCPUs)), MemSizeMib: sdk.Int64(int64(config.MemoryMiB))}
		if _, err := api.PutMachineConfiguration(operations.NewPutMachineConfigurationParamsWithContext(ctx).WithBody(size)); err != nil {
			return err
		}
		source := &models.BootSource{KernelImagePath: sdk.String(vmm.KernelFile), InitrdPath: vmm.InitramfsFile, BootArgs: strings.Join(kernelArgs, " ")}
		if _, err := api.PutGuestBootSource(operations.NewPutGuestBootSourceParamsWithContext(ctx).WithBody(source)); err != nil {
			return err
		}
		for _, file := range config.Disks() {
			id := strings.TrimSuffix(file, ".ext4")
			drive := &models.Drive{DriveID: &id, PathOnHost: &file, IsRootDevice: sdk.Bool(false), IsReadOnly: sdk.Bool(file != vmm.ScratchFile)}
			if _, err := api.PutGuestDriveByID(operations.NewPutGuestDriveByIDParamsWithContext(ctx).WithDriveID(id).WithBody(drive)); err != nil {
				return err
			}
		}
		eth := &models.NetworkInterface{IfaceID: sdk.String("eth0"), HostDevName: sdk.String(network.TapName), GuestMac: network.GuestMAC}
		if _, err := api.PutGuestNetworkInterfaceByID(operations.NewPutGuestNetworkInterfaceByIDParamsWithContext(ctx).WithIfaceID("eth0").WithBody(eth)); err != nil {
			return err
		}
		action := &models.InstanceActionInfo{ActionType: sdk.String(models.InstanceActionInfoActionTypeInstanceStart)}
		_, err := api.CreateSyncAction(operations.NewCreateSyncActionParamsWithContext(ctx).WithInfo(action))
		return err
	})
}

// Restore implements [vmm.VMM].
func (f *Firecracker) Restore(ctx context.Context, config vmm.Config, prepare func(pid int) error) (vmm.Machine, error) {
	return f.start(config, func(m *machine) error {
		_, err := m.api.LoadSnapshot(operations.NewLoadSnapshotParamsWithContext(ctx).WithBody(&models.SnapshotLoadParams{
			SnapshotPath: sdk.String(vmm.StateFile), MemFilePath: sdk.String(vmm.MemoryFile),
		}))
		if err != nil {
			return err
		}
		if err := prepare(m.PID()); err != nil {
			return err
		}
		return m.Resume(ctx)
	})
}
