package network

import (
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
		if n.Close(); err != nil {
			t.Fatal(err)
		}
		_ = tap.Close()
	}
}
