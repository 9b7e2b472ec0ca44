package network

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"sync"
	"syscall"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Namespace is one VM's network. One thread of this process lives in it, opens
// its sockets and starts its VMM. It has no name, so nothing is left of it
// once that thread and the VMM are gone, however they went.
type Namespace struct {
	link  Link
	calls chan func()

	closed context.Context
	close  context.CancelFunc
	// users are the thread and the relays.
	users sync.WaitGroup
}

// New makes a namespace with a TAP device. The caller closes it.
func New(link Link) (*Namespace, error) {
	n := &Namespace{link: link, calls: make(chan func())}
	n.closed, n.close = context.WithCancel(context.Background())
	entered := make(chan error)
	n.users.Add(1)
	onOwnThread(func() { n.inhabit(entered) })
	err := <-entered
	if err == nil {
		err = n.do(n.addTap)
	}
	if err != nil {
		n.Close()
		return nil, explain(err)
	}
	return n, nil
}

// Check reports, without making one, what keeps this process from making a namespace.
func Check() error {
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var capabilities [2]unix.CapUserData
	const needed = 1<<unix.CAP_SYS_ADMIN | 1<<unix.CAP_NET_ADMIN
	if err := unix.Capget(&header, &capabilities[0]); err == nil && capabilities[0].Effective&needed != needed {
		return explain(fs.ErrPermission)
	}
	return nil
}

func explain(err error) error {
	switch {
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("making the VM's network: %w; run this with sudo, or in a container with CAP_SYS_ADMIN, CAP_NET_ADMIN and /dev/net/tun", err)
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, unix.ENODEV):
		return fmt.Errorf("making the VM's network: /dev/net/tun is missing (%w); run \"modprobe tun\", or pass the device to this container", err)
	}
	return fmt.Errorf("making the VM's network: %w", err)
}

// onOwnThread starts f on a thread that ends with it, and so may change its namespace.
func onOwnThread(f func()) {
	started := make(chan struct{})
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() == os.Getpid() {
			// The main thread cannot end. Holding it makes the runtime pick another.
			defer runtime.UnlockOSThread()
			onOwnThread(f)
			close(started)
			return
		}
		close(started)
		f()
	}()
	<-started
}

func (n *Namespace) inhabit(entered chan<- error) {
	defer n.users.Done()
	entered <- unix.Unshare(unix.CLONE_NEWNET)
	for {
		select {
		case call := <-n.calls:
			call()
		case <-n.closed.Done():
			return
		}
	}
}

// do runs f on the namespace's thread.
func (n *Namespace) do(f func() error) error {
	result := make(chan error, 1)
	select {
	case n.calls <- func() { result <- f() }:
		return <-result
	case <-n.closed.Done():
		return net.ErrClosed
	}
}

func (n *Namespace) addTap() error {
	// IPv6 would wake the guest with router solicitations. The setting is the namespace's own.
	_ = os.WriteFile("/proc/sys/net/ipv6/conf/default/disable_ipv6", []byte("1"), 0)
	handle, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	defer handle.Close()
	tap := &netlink.Tuntap{LinkAttrs: netlink.LinkAttrs{Name: TapName}, Mode: netlink.TUNTAP_MODE_TAP, Flags: netlink.TUNTAP_NO_PI | netlink.TUNTAP_VNET_HDR}
	if err := handle.LinkAdd(tap); err != nil {
		return err
	}
	gatewayMAC, _ := net.ParseMAC(GatewayMAC)
	guestMAC, _ := net.ParseMAC(GuestMAC)
	return errors.Join(
		handle.LinkSetHardwareAddr(tap, gatewayMAC),
		handle.AddrAdd(tap, &netlink.Addr{IPNet: &net.IPNet{IP: n.link.Gateway.AsSlice(), Mask: net.CIDRMask(n.link.Guest.Bits(), 32)}}),
		handle.LinkSetUp(tap),
		handle.NeighSet(&netlink.Neigh{LinkIndex: tap.Index, State: netlink.NUD_PERMANENT, IP: n.link.Guest.Addr().AsSlice(), HardwareAddr: guestMAC}),
	)
}

// Start starts cmd in the namespace. The kernel kills it when the namespace is
// closed or this process dies, since its parent is the namespace's thread.
func (n *Namespace) Start(cmd *exec.Cmd) error {
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	cmd.SysProcAttr.Pdeathsig = unix.SIGKILL
	return n.do(cmd.Start)
}

// socket returns a new TCP socket of the namespace.
func (n *Namespace) socket() (fd int, err error) {
	err = n.do(func() (err error) {
		fd, err = unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		return err
	})
	return fd, err
}

// Dial connects to a TCP port of the guest.
func (n *Namespace) Dial(ctx context.Context, port uint16) (net.Conn, error) {
	inside, err := n.socket()
	if err != nil {
		return nil, err
	}
	defer unix.Close(inside)
	dialer := net.Dialer{
		// A paused guest answers no probes, and its death is learnt from its VMM.
		KeepAlive: -1,
		// The dialer's own socket is swapped for the namespace's before it connects,
		// so that waiting for the guest does not hold the namespace's thread.
		Control: func(_, _ string, raw syscall.RawConn) error {
			var swapErr error
			if err := raw.Control(func(fd uintptr) { swapErr = unix.Dup3(inside, int(fd), unix.O_CLOEXEC) }); err != nil {
				return err
			}
			return swapErr
		},
	}
	return dialer.DialContext(ctx, "tcp4", netip.AddrPortFrom(n.link.Guest.Addr(), port).String())
}

// Close ends the namespace's thread and its relays.
func (n *Namespace) Close() {
	n.close()
	n.users.Wait()
}
