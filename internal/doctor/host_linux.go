package doctor

import (
	"context"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/docker/go-units"
	"golang.org/x/sys/unix"

	"github.com/openenvvm/openenvvm/internal/host/cgroup"
	"github.com/openenvvm/openenvvm/internal/host/confine"
	"github.com/openenvvm/openenvvm/internal/host/identity"
	"github.com/openenvvm/openenvvm/internal/host/memory"
	"github.com/openenvvm/openenvvm/internal/host/sparse"
	"github.com/openenvvm/openenvvm/internal/network"
	"github.com/openenvvm/openenvvm/internal/store/cache"
	"github.com/openenvvm/openenvvm/internal/text/report"
	"github.com/openenvvm/openenvvm/internal/text/shell"
	"github.com/openenvvm/openenvvm/internal/vm"
	"github.com/openenvvm/openenvvm/internal/vm/firecracker"
	"github.com/openenvvm/openenvvm/internal/vm/qemu"
)

func examineHost(ctx context.Context) []Check {
	kvm, engine := checkKVM(ctx), checkFirecracker()
	emulator := passed("qemu", "found, for when Firecracker cannot run")
	if found, err := qemu.Find(); err != nil && kvm[0].Status == report.Pass && engine[0].Status == report.Pass {
		emulator = Check{Name: "qemu", Status: report.Skip, Message: "not found, and not needed"}
	} else if err != nil {
		emulator = failed("qemu", err.Error(), "Install QEMU, or fix KVM and Firecracker.")
	} else if weakness := found.Jail().Weakness; weakness != "" {
		emulator = warned("qemu", weakness, "Install QEMU where every user can run it, and see docs/security.md for the capabilities.")
	}
	return append(append(kvm, engine...), emulator, checkNetwork(), checkCgroups(), checkLimits(), checkDisk(), checkReflinks())
}

func checkKVM(ctx context.Context) []Check {
	var creation time.Duration
	err := firecracker.CheckKVM()
	if err == nil {
		ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
		defer cancel()
		ran := make(chan error, 1)
		go func() { ran <- runGuest(&creation) }()
		select {
		case err = <-ran:
		case <-ctx.Done():
			err = fmt.Errorf("a guest of a few instructions did not finish: %w", ctx.Err())
		}
	}
	switch {
	case err == nil:
		return []Check{passed("kvm", "%s", guestRan()), checkCreation(creation, identity.Kernel(), os.DirFS("/"))}
	case os.IsPermission(err):
		return []Check{warned("kvm", err.Error(), `Join its group with "sudo usermod -aG kvm $USER" and log in again, or use sudo.`)}
	}
	return []Check{warned("kvm", err.Error(), "VMs will be emulated, which is slow and no security boundary. Enable virtualisation in the firmware, or use a bare-metal or nested-virtualisation instance.")}
}

func checkFirecracker() []Check {
	install := fmt.Sprintf(`Run "%s", with its folder on PATH.`, shell.Self("doctor", "--install"))
	engine, err := firecracker.Find()
	if err == nil {
		err = engine.CheckVersion()
	}
	if err != nil {
		return []Check{warned("firecracker", err.Error(), install)}
	}
	jailer := passed("jailer", "Firecracker runs in a chroot, as a user of its own")
	if jail := engine.Jail(); jail.Weakness != "" {
		jailer = warned("jailer", jail.Weakness, install)
	} else if !jail.OwnUser {
		jailer = Check{Name: "jailer", Status: report.Skip, Message: "it needs root; Firecracker runs as this user"}
	}
	return []Check{passed("firecracker", "%s is version %s", engine.Path, engine.Version()), jailer}
}

func checkNetwork() Check {
	const name = "network"
	if err := unix.Access(confine.TunDevice, unix.R_OK|unix.W_OK); err != nil {
		return failed(name, fmt.Sprintf("%s: %v", confine.TunDevice, err),
			fmt.Sprintf(`Run "%s", pass the device to this container, or use sudo. Without root, its mode must be 0666.`, shell.AsRoot("modprobe", "tun")))
	}
	link, _ := network.ParseLink(network.DefaultAddress)
	namespace, err := network.New(link)
	if err != nil {
		return failed(name, err.Error(), "Without root, user namespaces must be allowed: see the sysctls user.max_user_namespaces and kernel.apparmor_restrict_unprivileged_userns.")
	}
	defer namespace.Close()
	if err := namespace.Relay(network.Policy{}, nil); err != nil {
		return warned(name, err.Error(), fmt.Sprintf(`Guests cannot connect out until "%s" works.`, shell.AsRoot("modprobe", "-a", "nft_chain_nat", "nft_redir")))
	}
	return passed(name, "a namespace with a TAP device and an egress rule can be made")
}

func checkCgroups() Check {
	parent, err := cgroup.Find()
	var group *cgroup.Group
	if err == nil {
		group, err = parent.New(cgroup.Limits{CPUs: 1, Threads: 1, MemoryBytes: 1 << 20})
	}
	if err != nil {
		return warned("cgroups", "VMMs will have no limits beyond their guests' size: "+err.Error(),
			`Use sudo, or set Delegate=yes on the unit or scope that it runs in. In a container, mount the cgroups writable.`)
	}
	group.Close()
	version := 1
	if parent.Unified {
		version = 2
	}
	return passed("cgroups", "version %d bounds each VMM", version)
}

func checkLimits() Check {
	const leastDescriptors, leastMemory = 4096, 1 << 30
	descriptors, available := network.DescriptorLimit(), memory.Available()
	text := fmt.Sprintf("%d descriptors, and %s of free memory", descriptors, units.BytesSize(float64(available)))
	var remedies []string
	if descriptors < leastDescriptors {
		remedies = append(remedies, `Each session needs 16 descriptors; raise the hard limit that "ulimit -Hn" shows, or LimitNOFILE in a unit.`)
	}
	if available < leastMemory {
		remedies = append(remedies, "Free some memory, or raise this container's limit.")
	}
	if len(remedies) > 0 {
		return warned("limits", text, strings.Join(remedies, " "))
	}
	return passed("limits", "%s", text)
}

func checkDisk() Check {
	const comfortable = 5 << 30
	remedy := fmt.Sprintf(`Run "%s", or set OPENENVVM_CACHE to a folder on another disk.`, shell.Self("cache", "prune"))
	var disk unix.Statfs_t
	dir, err := cache.Dir("")
	if err == nil {
		err = unix.Statfs(dir, &disk)
	}
	if err != nil {
		return failed("disk", err.Error(), remedy)
	}
	free := int64(disk.Bavail) * disk.Bsize
	text := fmt.Sprintf("%s free in %s", units.BytesSize(float64(free)), dir)
	switch {
	case disk.Blocks > 0 && free < vm.DiskReserve:
		return failed("disk", text, remedy)
	case disk.Blocks > 0 && free < comfortable:
		return warned("disk", text, remedy)
	}
	return passed("disk", "%s", text)
}

func checkReflinks() Check {
	const name = "reflinks"
	dir, err := cache.Dir("")
	var shares bool
	if err == nil {
		shares, err = sparse.SharesBlocks(dir)
	}
	switch {
	case err != nil:
		return Check{Name: name, Status: report.Skip, Message: "they could not be tried: " + err.Error()}
	case !shares:
		return warned(name, "the cache's file system has none, so a fork copies all that its parent wrote to its disk: once while the parent is paused, and once for each child",
			"If episodes write much before they fork, set OPENENVVM_CACHE to a folder on XFS or Btrfs.")
	}
	return passed(name, "the cache's file system has them, so a fork shares the blocks of its parent's disk")
}
