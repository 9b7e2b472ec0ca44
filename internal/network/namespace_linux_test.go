package network

import (
	"fmt"
	"os/exec"
	"sync"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/openenvvm/openenvvm/internal/host/confine"
)

func TestATapIsFreeWhileOtherProcessesStart(t *testing.T) {
	if Check() != nil || unix.Access(confine.TunDevice, unix.W_OK) != nil {
		t.Skip("needs root and a TUN device")
	}
	var starters sync.WaitGroup
	t.Cleanup(starters.Wait)
	for range 4 {
		starters.Go(func() {
			for t.Context().Err() == nil {
				// Making a namespace draws out the time from the fork to the exec.
				child := exec.Command("true")
				child.SysProcAttr = &syscall.SysProcAttr{Unshareflags: unix.CLONE_NEWNET}
				_ = child.Run()
			}
		})
	}
	link, _ := ParseLink(DefaultAddress)
	for range 100 {
		n, err := New(link)
		if err != nil {
			t.Fatal(err)
		}
		tap, err := n.OpenTap()
		n.Close()
		if err != nil {
			t.Fatal(err)
		}
		_ = tap.Close()
	}
}

// attached returns a new namespace with this process in the VMM's place.
func attached(t *testing.T) (n *Namespace, tap int) {
	link, _ := ParseLink(DefaultAddress)
	n, err := New(link)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(n.Close)
	device, err := n.OpenTap()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = device.Close() })
	return n, int(device.Fd())
}

// sendSYN sends one SYN, and reports whether a frame has reached the device by the time that the call returns.
func sendSYN(t *testing.T, n *Namespace, tap int) bool {
	fd, err := n.socket()
	if err != nil {
		t.Fatal(err)
	}
	defer unix.Close(fd)
	_ = unix.Connect(fd, &unix.SockaddrInet4{Addr: n.link.Guest.Addr().As4(), Port: 1})
	ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(tap), Events: unix.POLLIN}}, 0)
	return ready == 1
}

func TestATapCarriesNothingBeforeConnectAndLosesNothingAfter(t *testing.T) {
	if Check() != nil || unix.Access(confine.TunDevice, unix.W_OK) != nil {
		t.Skip("needs root and a TUN device")
	}
	// Many at once keep the kernel's lock on network devices busy.
	for i := range 8 {
		t.Run(fmt.Sprint(i), func(t *testing.T) {
			t.Parallel()
			for range 25 {
				n, tap := attached(t)
				if sendSYN(t, n, tap) {
					t.Fatal("a frame could reach a guest whose memory is not whole yet")
				}
				if err := n.Connect(); err != nil {
					t.Fatal(err)
				}
				if !sendSYN(t, n, tap) {
					t.Fatal("the first SYN was dropped")
				}
			}
		})
	}
}
