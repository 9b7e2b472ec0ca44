//go:build linux

// Package guest is what runs inside a VM as its agent: it sets the machine up as
// Docker would a container, runs the image's command, and answers the host.
package guest

import (
	"encoding/json"
	"fmt"
	"net"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/openenvvm/openenvvm/internal/guest/agent"
	"github.com/openenvvm/openenvvm/internal/guest/reseed"
)

// Role returns what this process is to do inside a guest, or nil outside one. The function does not return on success.
func Role() func() {
	switch {
	case os.Args[0] == firstProcessName && os.Getpid() == 1:
		return runFirstProcess
	case os.Args[0] == procMounterName && os.Getppid() == 0:
		return runProcMounter
	case os.Getpid() == 1 && os.Getenv(agent.GuestVariable) != "":
		return runAgent
	}
	return nil
}

// runAgent runs the guest until the host ends it. If the guest cannot be set up,
// it says why on the console and ends the VM.
func runAgent() {
	fmt.Println("openenvvm:", run())
	_ = unix.IoctlSetInt(1, unix.TCSBRK, 1) // wait for the console to drain
	_ = unix.Reboot(unix.LINUX_REBOOT_CMD_RESTART)
}

func run() error {
	began := initStart()
	var boot agent.Boot
	data, err := os.ReadFile(agent.SpecFile)
	if err == nil {
		err = json.Unmarshal(data, &boot)
	}
	if err != nil {
		return err
	}
	// The initramfs has this program and the disks' mounts, and no path leads there once the image is the root.
	initramfs, err := os.Open("/")
	if err != nil {
		return err
	}
	defer initramfs.Close()
	for _, step := range []struct {
		name string
		do   func() error
	}{
		{"setting the clock", func() error { return setClock(boot.Time.UnixNano()) }},
		{"mounting the root disk", mountRoot},
		{"mounting /proc, /sys and /dev", func() error { return mountSystem(boot.Spec) }},
		{"configuring the network", func() error { return configureNetwork(boot.Spec) }},
		{"setting the kernel's limits", setLimits},
		{"mounting the image's volumes", func() error { return mountImageVolumes(pathOf(initramfs), boot.Volumes) }},
		{"writing /etc", func() error { return writeEtc(boot.Spec) }},
		{"installing the Python hook", func() error { return reseed.Install(boot.PythonLibs) }},
		{"mounting the volumes", func() error { return mountVolumes(boot.Mounts) }},
	} {
		if err := step.do(); err != nil {
			return fmt.Errorf("%s: %w", step.name, err)
		}
	}

	container := &container{initramfs: initramfs, children: newChildren()}
	random, err := newRandomness(container.processes)
	if err == nil {
		err = random.seedKernel(boot.Entropy)
	}
	if err != nil {
		return fmt.Errorf("seeding the kernel: %w", err)
	}
	listener, err := net.ListenTCP("tcp4", net.TCPAddrFromAddrPort(netip.AddrPortFrom(boot.Address.Addr(), agent.Port)))
	if err != nil {
		return err
	}
	s := &server{token: boot.Token, spec: boot.Spec, random: random, host: newHostLink(), container: container, clock: clock{processes: container.processes}}
	s.command = startCommand(boot.Spec, s.host, container)
	fmt.Println(agent.ReadyLine, time.Since(began))
	return s.serve(listener)
}

// initStart returns when the kernel started this program, which is when its file was first read.
func initStart() time.Time {
	now := time.Now()
	var program unix.Stat_t
	if unix.Stat("/init", &program) != nil {
		return now
	}
	// Going from now keeps the monotonic reading, which setting the clock does not change.
	return now.Add(time.Unix(program.Atim.Unix()).Sub(now))
}
