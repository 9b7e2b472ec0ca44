package main

import (
	"context"
	"errors"
	"net"
	"sync/atomic"
	"time"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/control"
	"github.com/openenvvm/openenvvm/internal/launch"
	"github.com/openenvvm/openenvvm/internal/network/relay"
	"github.com/openenvvm/openenvvm/internal/text/terminal"
	"github.com/openenvvm/openenvvm/internal/vm"
)

// stopGrace is how long a server has after its stop signal, as in "docker stop".
const stopGrace = 10 * time.Second

func run(ctx context.Context, a *app, address listenAddress, options launch.Options) (err error) {
	s := newService(a, control.Run)
	if pkg, _ := bundle.Open(options.Package); !options.NoServer && (pkg == nil || !pkg.Metadata.NoServer) {
		if err := s.listen(address, net.KeepAliveConfig{Enable: true}); err != nil {
			return err
		}
		defer s.listener.Close()
	}
	launcher, err := launch.New(ctx, options)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, launcher.Close()) }()
	s.item.Environment, s.item.Package = launcher.Bundle.Metadata.EnvName, launcher.Bundle.Dir
	return runOne(ctx, s, launcher, len(options.Command) > 0)
}

func runOne(ctx context.Context, s *service, launcher *launch.Launcher, ownCommand bool) (err error) {
	var running atomic.Pointer[vm.VM]
	stopControl, err := control.Serve(launcher.Dir(), func() []control.Target {
		t := s.target("starting")
		if machine := running.Load(); machine != nil {
			t.State, t.Open = "running", machine.Open
		}
		return []control.Target{t}
	})
	if err != nil {
		return err
	}
	defer stopControl()

	stdout, stderr := terminal.NewLines(func(line string) { s.output("", false, line) }), terminal.NewLines(func(line string) { s.output("", true, line) })
	defer stdout.Flush()
	defer stderr.Flush()
	machine, err := launcher.First(ctx, vm.Output{Stdout: stdout, Stderr: stderr})
	if err != nil {
		// The user's own command need not be a server.
		if ownCommand && exitedCleanly(err) {
			return nil
		}
		return err
	}
	defer func() { err = errors.Join(err, machine.Close()) }()
	running.Store(machine)
	s.announce(launcher.VMM.Name(), "")

	defer context.AfterFunc(ctx, func() {
		s.log.Info("Stopping; press Ctrl-C again to end the VM at once")
		grace, cancel := context.WithTimeout(s.hurry, stopGrace)
		defer cancel()
		machine.Stop(grace)
		_ = machine.Close()
	})()
	if s.listener != nil {
		relay.Forward(machine.Life(), s.listener, machine.Dial)
	}
	<-machine.Life().Done()
	if cause := context.Cause(machine.Life()); ctx.Err() == nil && !exitedCleanly(cause) {
		return cause
	}
	if ctx.Err() == nil {
		s.log.Info("The server exited with status 0")
	}
	return nil
}

func exitedCleanly(err error) bool {
	var exit *vm.ExitError
	return errors.As(err, &exit) && exit.Status == 0
}
