//go:build linux && arm64host

package qemu

import (
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"github.com/openenvvm/openenvvm/internal/bundle"
)

// This runs no guest, so any machine that has qemu-system-aarch64 can run it.
func TestTheArm64BoardTakesAsManyVCPUsAsAPackageMayHave(t *testing.T) {
	b := boards["arm64"]
	cmd := exec.CommandContext(t.Context(), b.program, "-nodefaults", "-display", "none", "-S", "-monitor", "stdio",
		"-machine", b.machine, "-cpu", b.cpu, "-smp", fmt.Sprint(bundle.MaxVCPUs))
	cmd.Stdin = strings.NewReader("info cpus\nquit\n")
	output, err := cmd.CombinedOutput()
	if cpus := strings.Count(string(output), "CPU #"); err != nil || cpus != bundle.MaxVCPUs {
		t.Errorf("QEMU made %d vCPUs: %v\n%s", cpus, err, output)
	}
}
