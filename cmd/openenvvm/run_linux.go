package main

import (
	"context"
	"errors"
	"net"
	"os"
	"time"

	"github.com/openenvvm/openenvvm/internal/guest"
	"github.com/openenvvm/openenvvm/internal/launch"
	"github.com/openenvvm/openenvvm/internal/relay"
	"github.com/openenvvm/openenvvm/internal/terminal"
	"github.com/openenvvm/openenvvm/internal/vm"
)

// stopGrace is how long a server has after its stop signal, as in "docker stop".
const stopGrace = 10 * time.Second

func becomeInitInGuest() {
	if guest.IsInit() {
		guest.Main()
		os.Exit(1)
	}
}

func run(ctx context.Context, a *app, address listenAddress, options launch.Options) (err error) {
	began := time.Now()
	listener, err := address.listen(net.KeepAliveConfig{Enable: true})
	if err != nil {
		return err
	}
	defer listener.Close()
	launcher, err := launch.New(ctx, options)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, launcher.Close()) }()

	stdout, stderr := terminal.LinesTo(os.Stdout), terminal.LinesTo(a.screen)
	defer stdout.Flush()
	defer stderr.Flush()
	machine, err := launcher.First(ctx, vm.Output{Stdout: stdout, Stderr: stderr})
	if err != nil {
		// The user's own command need not be a server.
		if len(options.Command) > 0 && exitedCleanly(err) {
			return nil
		}
		return err
	}
	defer func() { err = errors.Join(err, machine.Close()) }()
	a.log.Infof("Serving %s at http://%s (%s, ready in %.2fs)",
		launcher.Bundle.Metadata.EnvName, listener.Addr(), launcher.VMM.Name(), time.Since(began).Seconds())

	defer context.AfterFunc(ctx, func() {
		a.log.Info("Stopping; press Ctrl-C again to end the VM at once")
		grace, cancel := context.WithTimeout(a.hurry, stopGrace)
		defer cancel()
		machine.Stop(grace)
		_ = machine.Close()
	})()
	relay.Forward(machine.Life(), listener, machine.Dial)
	if cause := context.Cause(machine.Life()); ctx.Err() == nil && !exitedCleanly(cause) {
		return cause
	}
	if ctx.Err() == nil {
		a.log.Info("The server exited with status 0")
	}
	return nil
}

func exitedCleanly(err error) bool {
	var exit *vm.ExitError
	return errors.As(err, &exit) && exit.Status == 0
}
