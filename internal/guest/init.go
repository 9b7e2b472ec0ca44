//go:build linux

// Package guest is what runs inside a VM as PID 1: it sets the machine up as
// Docker would a container, runs the image's command, and answers the host.
package guest

import (
	"encoding/json"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/signal"
	"time"

	"golang.org/x/sys/unix"

	"github.com/openenvvm/openenvvm/internal/guest/agent"
)

// IsInit reports whether this process is PID 1 of a guest.
func IsInit() bool { return os.Getpid() == 1 && os.Getenv(agent.GuestVariable) != "" }

// Main runs the guest until the host ends it. If the guest cannot be set up,
// it says why on the console and ends the VM.
func Main() {
	fmt.Println("openenvvm:", run())
	_ = unix.IoctlSetInt(1, unix.TCSBRK, 1) // wait for the console to drain
	_ = unix.Reboot(unix.LINUX_REBOOT_CMD_RESTART)
}

func run() error {
	// Go's handlers would let "kill 1" panic the kernel. Signals are caught rather
	// than ignored, since the command would inherit the ignoring.
	signal.Notify(make(chan os.Signal, 1), unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGTERM, unix.SIGABRT)

	began := initStart()
	var boot agent.Boot
	data, err := os.ReadFile(agent.SpecFile)
	if err == nil {
		err = json.Unmarshal(data, &boot)
	}
	if err != nil {
		return err
	}
	for _, step := range []struct {
		name string
		do   func() error
	}{
		{"setting the clock", func() error { return setClock(boot.Time.UnixNano()) }},
		{"mounting the root disk", mountRoot},
		{"mounting /proc, /sys and /dev", func() error { return mountSystem(boot.Spec) }},
		{"configuring the network", func() error { return configureNetwork(boot.Spec) }},
		{"locking the kernel's settings", lockKernelSettings},
		{"writing /etc", func() error { return writeEtc(boot.Spec) }},
		{"installing the Python hook", func() error { return installHook(boot.PythonLibs) }},
		{"mounting the volumes", func() error { return mountVolumes(boot.Mounts) }},
	} {
		if err := step.do(); err != nil {
			return fmt.Errorf("%s: %w", step.name, err)
		}
	}

	random, err := newRandomness()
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
	s := &server{token: boot.Token, spec: boot.Spec, random: random, host: newHostLink(), children: newChildren()}
	s.command = startCommand(boot.Spec, s.host, s.children)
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

func setClock(unixNano int64) error {
	now := unix.NsecToTimespec(unixNano)
	return unix.ClockSettime(unix.CLOCK_REALTIME, &now)
}
