//go:build linux

// Package firecracker runs guests on KVM.
package firecracker

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"runtime"
	"strings"
	"sync"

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

// promptReporting has a guest report most of what it frees, and soon.
var promptReporting = []string{
	// Runs of 128 KiB will do. With the usual 2 MiB, the few pages that a heap keeps can hold back two thirds of it.
	"page_reporting.page_reporting_order=5",
	// Each CPU's own list of free pages, which is never reported, could otherwise grow to an eighth of the memory.
	"sysctl.vm.percpu_pagelist_high_fraction=128",
}

// Boot implements [vmm.VMM].
func (f *Firecracker) Boot(ctx context.Context, config vmm.Config, kernelArgs []string) (vmm.Machine, error) {
	kernelArgs = append(kernelArgs, "console=ttyS0", "reboot=k")
	kernelArgs = append(kernelArgs, promptReporting...)
	if runtime.GOARCH == "amd64" {
		// Probing for a keyboard takes half a second.
		kernelArgs = append(kernelArgs, "i8042.noaux", "i8042.nomux", "i8042.dumbkbd")
	}
	m, err := f.start(config)
	if err != nil {
		return nil, err
	}
	for _, r := range f.bootRequests(config, kernelArgs) {
		if err := m.api.put(ctx, r.path, r.body); err != nil {
			m.Close()
			return nil, err
		}
	}
	m.checkFilter()
	return m, nil
}

type request struct {
	path string
	body object
}

func (f *Firecracker) bootRequests(config vmm.Config, kernelArgs []string) []request {
	requests := []request{
		{"/machine-config", object{"vcpu_count": config.VCPUs, "mem_size_mib": config.MemoryMiB}},
		{"/boot-source", object{"kernel_image_path": vmm.KernelFile, "initrd_path": vmm.InitramfsFile, "boot_args": strings.Join(kernelArgs, " ")}},
		{"/network-interfaces/eth0", object{"iface_id": "eth0", "host_dev_name": network.TapName, "guest_mac": network.GuestMAC}},
	}
	for _, file := range config.Disks() {
		id := strings.TrimSuffix(file, ".ext4")
		requests = append(requests, request{"/drives/" + id, object{"drive_id": id, "path_on_host": file, "is_root_device": false, "is_read_only": file != vmm.ScratchFile}})
	}
	// The balloon is never inflated. It is how the guest tells of pages that it has freed.
	if f.require(toReportFreePages) == nil {
		requests = append(requests, request{"/balloon", object{"amount_mib": 0, "deflate_on_oom": false, "free_page_reporting": true}})
	}
	return append(requests, request{"/actions", object{"action_type": "InstanceStart"}})
}

// Spawn implements [vmm.VMM].
func (f *Firecracker) Spawn(config vmm.Config) (vmm.Machine, error) {
	m, err := f.start(config)
	if err != nil {
		return nil, err
	}
	return m, nil
}
