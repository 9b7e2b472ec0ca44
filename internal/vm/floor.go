//go:build linux

package vm

import (
	"context"
	"os/exec"
	"time"

	"github.com/openenvvm/openenvvm/internal/vm/vmm"
)

// RestoreBare is the floor that Restore is measured against: the VMM alone loads
// the snapshot in dir, with no cgroup, relay or agent. The VM has a stale clock
// and its siblings' random numbers, and only Dial and Close work on it.
// It also returns when the VMM was started, by when its folder and network were ready.
func (t *Template) RestoreBare(ctx context.Context, dir string) (v *VM, began time.Time, err error) {
	saved, err := readGuest(dir)
	if err != nil {
		return nil, began, err
	}
	v, err = t.start(ctx, saved, t.disks, false, func(ctx context.Context, v *VM, config vmm.Config) error {
		if err := v.inherit(dir, saved); err != nil {
			return err
		}
		if v.group != nil {
			v.group.Close()
			v.group = nil
		}
		config.Start = func(cmd *exec.Cmd) error {
			began = time.Now()
			return v.start(cmd)
		}
		machine, err := t.config.VMM.Restore(ctx, config, func(int) error { return v.namespace.Connect() })
		if err != nil {
			return v.withConsole(err)
		}
		v.machine = machine
		go v.watchMachine()
		return nil
	})
	return v, began, err
}
