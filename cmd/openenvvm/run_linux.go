package main

import (
	"context"
	"errors"
	"net"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/control"
	"github.com/openenvvm/openenvvm/internal/launch"
	"github.com/openenvvm/openenvvm/internal/launch/autobuild"
	"github.com/openenvvm/openenvvm/internal/vm"
)

func run(ctx context.Context, a *app, f *runVerbFlags, options launch.Options) (err error) {
	r := &runner{options: options}
	r.service = newService(a, control.Run, &r.options)
	defer r.stopListening()
	if !f.isInteractive() && !options.NoServer && !lacksServer(options.Package) {
		if err := r.listen(f.listenAddress, net.KeepAliveConfig{Enable: true}); err != nil {
			return err
		}
	}
	var source *builtSource
	if autobuild.IsSource(options.Package) {
		if source, err = buildSource(ctx, a, &f.source, options.Package); err != nil {
			return err
		}
		defer source.close()
		options.Package = source.build.Dir
	}
	if lacksServer(options.Package) {
		r.stopListening()
	}
	if f.isInteractive() {
		return r.interact(ctx, options.Package, f.streams)
	}
	return r.serve(ctx, options.Package, source)
}

func lacksServer(target string) bool {
	pkg, err := bundle.Open(target)
	return err == nil && pkg.Metadata.NoServer
}

// serve runs the server of a package, and of each later build if the source is watched, until the one that is served ends.
func (r *runner) serve(ctx context.Context, pkg string, source *builtSource) (err error) {
	closeAll, err := r.startFirst(ctx, pkg)
	if err != nil {
		// The user's own command need not be a server.
		if len(r.options.Command) > 0 && exitedCleanly(err) {
			return nil
		}
		return err
	}
	defer func() { err = errors.Join(err, closeAll()) }()
	r.announce(r.current().launcher.VMM.Name(), "")
	defer r.forward()()
	defer source.followEdits(ctx, func(ctx context.Context, next *autobuild.Build) error { return r.replace(ctx, next.Dir) })()

	cause := r.awaitEnd(ctx)
	switch {
	case ctx.Err() != nil:
		r.log.Info("Stopping; press Ctrl-C again to end the VM at once")
		r.current().stop(r.hurry)
	case !exitedCleanly(cause):
		return cause
	default:
		r.log.Info("The server exited with status 0")
	}
	return nil
}

func exitedCleanly(err error) bool {
	var exit *vm.ExitError
	return errors.As(err, &exit) && exit.Status == 0
}
