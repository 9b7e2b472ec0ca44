//go:build linux

package pool

import (
	"fmt"
	"os"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// An idle server still wakes many times a second, and under emulation a few
// dozen of them would take every CPU from the VMs that clients are waiting for.
// So a VM with no request runs only when nothing else wants to.
const (
	restAfter    = 500 * time.Millisecond
	restingNice  = 19
	niceToKernel = 20 // getpriority returns this minus the nice value
)

// mayRaisePriority reports whether a lowered priority can be put back.
var mayRaisePriority = sync.OnceValue(func() bool {
	var capabilities [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &capabilities[0])
	return err == nil && capabilities[0].Effective&(1<<unix.CAP_SYS_NICE) != 0
})

// rest lowers the priority of the session's VM, if nothing is being asked of it.
func (s *Session) rest() {
	select {
	case s.turn <- struct{}{}:
		defer func() { <-s.turn }()
	default:
		return
	}
	s.mu.Lock()
	idle := s.inFlight == 0 && time.Since(s.lastUsed) > restAfter
	s.mu.Unlock()
	if g := s.guest; idle && g != nil && !g.resting && mayRaisePriority() {
		g.resting = true
		g.setNice(restingNice)
	}
}

// wake undoes rest.
func (g *instance) wake() {
	if g != nil && g.resting {
		g.resting = false
		own, _ := unix.Getpriority(unix.PRIO_PROCESS, 0) // it cannot fail for the caller
		g.setNice(niceToKernel - own)
	}
}

func (g *instance) setNice(nice int) {
	if g.vm.Life().Err() != nil {
		return // its process id may be another's by now
	}
	threads, _ := os.ReadDir(fmt.Sprintf("/proc/%d/task", g.vm.PID()))
	for _, thread := range threads {
		if id, err := strconv.Atoi(thread.Name()); err == nil {
			_ = unix.Setpriority(unix.PRIO_PROCESS, id, nice) // the thread may have just ended
		}
	}
}
