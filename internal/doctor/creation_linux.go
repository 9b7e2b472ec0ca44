package doctor

import (
	"fmt"
	"io/fs"
	"strings"
	"time"

	"github.com/openenvvm/openenvvm/internal/host/identity"
)

// slowCreation is several times what KVM_CREATE_VM takes when it does not wait for the cgroups' lock.
const slowCreation = 3 * time.Millisecond

// checkCreation judges the time that KVM took to make a VM, which every restore spends. Firecracker's
// docs/prod-host-setup.md explains why that is long on x86 from Linux 6.1 on. root is the host's file system.
func checkCreation(took time.Duration, kernel identity.Linux, root fs.FS) Check {
	const name = "vm creation"
	has := func(file, text string) bool {
		content, _ := fs.ReadFile(root, file)
		return strings.Contains(string(content), text)
	}
	const hugePages = "sys/module/kvm/parameters/nx_huge_pages"
	_, missing := fs.Stat(root, hugePages)
	message := fmt.Sprintf("KVM made a VM in %.1f ms", took.Seconds()*1000)
	if took < slowCreation || missing != nil || !kernel.AtLeast(6, 1) || has(hugePages, "never") || has("proc/self/mountinfo", "favordynmods") {
		return passed(name, "%s", message)
	}
	remedy := `Run "sudo mount -o remount,favordynmods /sys/fs/cgroup", or on cgroup v1 boot with cgroup_favordynmods=true.`
	if has("sys/devices/system/cpu/vulnerabilities/itlb_multihit", "Not affected") {
		remedy += " On this CPU it is also safe to boot with kvm.nx_huge_pages=never."
	}
	return warned(name, message+", which every restore will wait for", remedy)
}
