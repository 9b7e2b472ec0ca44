package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"runtime/debug"
	"time"

	"github.com/docker/go-units"

	"github.com/openenvvm/openenvvm/internal/gateway"
	"github.com/openenvvm/openenvvm/internal/launch"
	"github.com/openenvvm/openenvvm/internal/pool"
)

func runPool(ctx context.Context, a *app, f *poolFlags, options launch.Options) (err error) {
	began := time.Now()
	debug.SetMaxThreads(math.MaxInt32) // each VM has two
	listener, err := f.listen(gateway.KeepAlive)
	if err != nil {
		return err
	}
	defer listener.Close()
	launcher, err := launch.New(ctx, options)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, launcher.Close()) }()

	p := pool.New(launcher, pool.Config{
		Size: f.size, Max: f.max, QueueTimeout: f.queueTimeout, IdleTimeout: f.idleTimeout,
		FreshOnReset: f.fresh == "reset", RequireReset: f.requireReset, CheckpointQuota: f.quotaBytes,
		Stdout: a.screen.Beside(os.Stdout), Stderr: a.screen, Log: a.log,
	})
	front := gateway.New(p, gateway.Config{Token: f.token, StallTimeout: f.idleTimeout, Log: a.log})
	defer front.Close(a.hurry)
	defer p.Close(a.hurry)
	served := make(chan error, 1)
	go func() { served <- front.Serve(listener) }()

	if err := p.Start(ctx); err != nil {
		return err
	}
	a.log.Infof("Serving %s at http://%s (%s, ready in %.2fs), with room for %d sessions",
		launcher.Bundle.Metadata.EnvName, listener.Addr(), launcher.VMM.Name(), time.Since(began).Seconds(), p.Status().MaxSessions)
	defer showStatus(a, p)()
	select {
	case err := <-served:
		return err
	case <-ctx.Done():
	}

	if n := p.Status().Sessions; n > 0 {
		a.log.Infof("Stopping; %d sessions have %v to finish. Press Ctrl-C again to end them now", n, f.drainTimeout)
	}
	draining, cancel := context.WithTimeout(a.hurry, f.drainTimeout)
	defer cancel()
	p.Drain(draining)
	return nil
}

// showStatus keeps a line about the pool on a terminal, until stop is called.
func showStatus(a *app, p *pool.Pool) (stop func()) {
	if !a.screen.Live() {
		return func() {}
	}
	stopping := make(chan struct{})
	go func() {
		for {
			s := p.Status()
			a.screen.SetStatus(fmt.Sprintf("%s: %d/%d sessions, %d queued, %d/%d standing by, %s",
				s.Phase, s.Sessions, s.MaxSessions, s.Queued, s.Standby, s.Size, units.BytesSize(float64(s.MemoryBytes))))
			select {
			case <-stopping:
				return
			case <-time.After(500 * time.Millisecond):
			}
		}
	}()
	return func() { stopping <- struct{}{} }
}
