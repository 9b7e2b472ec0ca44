//go:build linux

package firecracker

import (
	"context"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"time"

	"github.com/openenvvm/openenvvm/internal/host/identity"
	"github.com/openenvvm/openenvvm/internal/text/shell"
)

// version is the major, minor and patch number.
type version [3]int

func (v version) String() string { return fmt.Sprintf("%d.%d.%d", v[0], v[1], v[2]) }

// requirement is the oldest version that can do something, and what older ones get wrong.
type requirement struct {
	least  version
	reason string
}

var (
	toBoot            = requirement{version{1, 8, 0}, "the guest's kernel finds its disks through ACPI"}
	toFork            = requirement{version{1, 13, 0}, "it reads a clone's memory before that can be written, so it cannot fork"}
	toReportFreePages = requirement{version{1, 14, 0}, "it cannot take back the memory that a guest frees"}
	toKeepCET         = requirement{version{1, 16, 1}, `its snapshots leave out IA32_XSS, so on this host's kernel and CPU a restored guest would crash with "Bad FPU state"`}
)

// toRun returns what a host needs of Firecracker. From Linux 6.18 on, KVM gives guests the CPU's control-flow protection.
func toRun(kernel identity.Linux, hasCET bool) requirement {
	if hasCET && kernel.AtLeast(6, 18) {
		return toKeepCET
	}
	return toBoot
}

// CheckVersion reports a Firecracker that is too old to run guests on this host.
func (f *Firecracker) CheckVersion() error {
	// Linux lists the shadow stack only if it uses it itself, but every AMD CPU with VAES has one.
	return f.require(toRun(identity.Kernel(), identity.HasCPUFlag("shstk", "user_shstk", "ibt") || identity.HasCPUFlag("svm") && identity.HasCPUFlag("vaes")))
}

// CheckForks reports a Firecracker that is too old to fork.
func (f *Firecracker) CheckForks() error { return f.require(toFork) }

func (f *Firecracker) require(r requirement) error {
	found, err := f.version()
	if err == nil && slices.Compare(found[:], r.least[:]) < 0 {
		return fmt.Errorf(`%s is Firecracker %s, which is too old: %s; %s or later is needed, which "%s" downloads and checks`,
			f.Path, found, r.reason, strings.TrimSuffix(r.least.String(), ".0"), shell.Self("doctor", "--install"))
	}
	return err
}

// Version implements [vmm.VMM].
func (f *Firecracker) Version() string {
	if found, err := f.version(); err == nil {
		return found.String()
	}
	return ""
}

func readVersion(path string) (v version, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	output, err := exec.CommandContext(ctx, path, "--version").Output()
	if err == nil {
		_, err = fmt.Sscanf(string(output), "Firecracker v%d.%d.%d", &v[0], &v[1], &v[2])
	}
	if err != nil {
		return v, fmt.Errorf("%s does not give a Firecracker version (%w); set %s to Firecracker's path", path, err, Variable)
	}
	return v, nil
}
