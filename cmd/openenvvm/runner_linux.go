package main

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/openenvvm/openenvvm/internal/control"
	"github.com/openenvvm/openenvvm/internal/guest/agent"
	"github.com/openenvvm/openenvvm/internal/launch"
	"github.com/openenvvm/openenvvm/internal/network/relay"
	"github.com/openenvvm/openenvvm/internal/vm"
)

// stopGrace is how long a server has after its stop signal, as in "docker stop".
const stopGrace = 10 * time.Second

// runner has the VM that run serves. Under --watch it also has those of earlier builds, until their clients have gone.
type runner struct {
	*service
	options launch.Options

	mu     sync.Mutex
	served *servedVM
	// ending ends when run does, and retiring counts the earlier VMs.
	ending   context.Context
	retiring sync.WaitGroup
}

// servedVM is a VM, and the launcher that it alone uses.
type servedVM struct {
	*vm.VM
	launcher    *launch.Launcher
	flushOutput func()
	// clients counts its connections, and grows only while it is the one that is served.
	clients   sync.WaitGroup
	hadClient atomic.Bool
}

func (r *runner) current() *servedVM {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.served
}

// join counts a client of the VM that is served, if there is one. The caller says when it is done.
func (r *runner) join() *servedVM {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.served != nil {
		r.served.clients.Add(1)
	}
	return r.served
}

func (r *runner) open(ctx context.Context, pkg string) (*launch.Launcher, error) {
	options := r.options
	options.Package = pkg
	return launch.New(ctx, options)
}

// start closes the launcher if it fails.
func (r *runner) start(ctx context.Context, launcher *launch.Launcher) (*servedVM, error) {
	output, flush := r.guestOutput("")
	guest, err := launcher.First(ctx, output)
	if err != nil {
		flush()
		return nil, errors.Join(err, launcher.Close())
	}
	return &servedVM{VM: guest, launcher: launcher, flushOutput: flush}, nil
}

// startFirst starts a VM that ps and exec can reach, even while it boots. The caller calls closeAll.
func (r *runner) startFirst(ctx context.Context, pkg string) (closeAll func() error, err error) {
	launcher, err := r.open(ctx, pkg)
	if err != nil {
		return nil, err
	}
	r.item.Environment, r.item.Package = launcher.Bundle.Metadata.EnvName, launcher.Bundle.Dir
	stopControl, err := r.serveControl(true, func() []control.Target { return []control.Target{r.ownTarget()} })
	if err != nil {
		return nil, errors.Join(err, launcher.Close())
	}
	first, err := r.start(ctx, launcher)
	if err != nil {
		stopControl()
		return nil, err
	}
	ending, end := context.WithCancel(context.Background())
	r.mu.Lock()
	defer r.mu.Unlock()
	r.served, r.ending = first, ending
	return func() error {
		defer stopControl()
		end()
		r.retiring.Wait()
		return r.current().close()
	}, nil
}

func (r *runner) ownTarget() control.Target {
	if r.current() == nil {
		return r.target("starting")
	}
	t := r.target("running")
	t.Open = func(ctx context.Context, task agent.Task) (net.Conn, error) {
		guest := r.join()
		return launch.Visit(ctx, guest, task, guest.clients.Done)
	}
	return t
}

// replace gives new connections a VM of another package, once its server answers.
func (r *runner) replace(ctx context.Context, pkg string) error {
	launcher, err := r.open(ctx, pkg)
	if err != nil {
		return err
	}
	next, err := r.start(ctx, launcher)
	if err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	old := r.served
	r.served = next
	r.retiring.Go(func() {
		if err := old.retire(r.ending); err != nil {
			r.log.Warnf("The files of an earlier build's VM were left behind: %v", err)
		}
	})
	return nil
}

// forward passes each connection to the VM that is served when it comes, until stop is called.
func (r *runner) forward() (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var forwarding sync.WaitGroup
	if listener := r.listener; listener != nil {
		forwarding.Go(func() {
			relay.Serve(ctx, listener, func(client net.Conn) {
				guest := r.join()
				defer guest.clients.Done()
				alive, cancel := guest.WhileAlive(ctx)
				defer cancel()
				defer context.AfterFunc(alive, func() { _ = client.Close() })()
				guest.hadClient.Store(true)
				relay.JoinDialled(alive, client, guest.Dial)
			})
		})
	}
	return func() { cancel(); forwarding.Wait() }
}

// awaitEnd returns why the VM that is served has ended, unless ctx ends first.
func (r *runner) awaitEnd(ctx context.Context) error {
	for {
		guest := r.current()
		select {
		case <-ctx.Done():
			return nil
		case <-guest.Life().Done():
		}
		if guest == r.current() {
			return context.Cause(guest.Life())
		}
	}
}

// stop gives the server its stop signal, and its grace unless ctx ends first.
func (v *servedVM) stop(ctx context.Context) {
	if v.hadClient.Load() {
		v.RecordWorkingSet() // run passes bytes on unread, so it does not know when the first reset was
	}
	grace, cancel := context.WithTimeout(ctx, stopGrace)
	defer cancel()
	v.Stop(grace)
}

// retire closes the VM once its clients have gone, or when ctx ends.
func (v *servedVM) retire(ctx context.Context) error {
	unused := make(chan struct{})
	go func() {
		defer close(unused)
		v.clients.Wait()
	}()
	select {
	case <-unused:
		v.stop(ctx)
	case <-ctx.Done():
	}
	return v.close()
}

func (v *servedVM) close() error {
	defer v.flushOutput()
	return errors.Join(v.Close(), v.launcher.Close())
}
