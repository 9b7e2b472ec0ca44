//go:build linux

package pool_test

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/openenvvm/openenvvm/internal/launch"
	"github.com/openenvvm/openenvvm/internal/pool"
	"github.com/openenvvm/openenvvm/internal/pool/machine"
	"github.com/openenvvm/openenvvm/internal/pool/machine/machinetest"
	"github.com/openenvvm/openenvvm/internal/pool/session"
)

// editedCatalogue has one package, whose version changes as under --watch.
type editedCatalogue struct {
	*machinetest.Source
	served machine.Source
}

func (c *editedCatalogue) Default() machine.Source                     { return c.served }
func (c *editedCatalogue) Find(launch.Request) (machine.Source, error) { return c.served, nil }

func (r *rig) version(name string) machine.Source {
	source, err := r.source.Find(launch.Request{Env: map[string]string{"VERSION": name}})
	check(r.t, err)
	return source
}

func TestAReplacedPackageServesOnlyTheSessionsThatItHad(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		var failing atomic.Bool
		failure := errors.New("a syntax error")
		r.source.Before = func(operation string, _ int) error {
			if operation != "start" {
				return nil
			}
			time.Sleep(time.Second)
			if failing.Load() {
				return failure
			}
			return nil
		}
		first, broken, second := r.version("first"), r.version("broken"), r.version("second")
		edited := &editedCatalogue{r.source, first}
		r.Pool = pool.New(edited, r.config)
		defer func() { r.Close(context.Background()); check(t, edited.served.Close()) }()
		check(t, r.Start(t.Context()))
		time.Sleep(time.Minute)

		failing.Store(true)
		if err := r.Replace(t.Context(), broken); !errors.Is(err, failure) {
			t.Fatalf("a version that does not start gave %v", err)
		}
		failing.Store(false)
		old := r.player()
		common, err := r.Shared(t.Context(), launch.Request{})
		check(t, err)
		r.step(&player{Session: common}, action{})
		r.step(old, action{})

		// A standby VM of the old version is still on its way when the new one takes over.
		brief := r.newSession()
		time.AfterFunc(time.Second/2, func() {
			_ = brief.Start(t.Context()) // it only has to take a VM
			brief.Close()
		})
		check(t, r.Replace(t.Context(), second))
		edited.served = second
		time.Sleep(time.Minute)
		fresh := r.player()
		if seen, err := old.overHTTP(session.Step, "/step", action{}); err != nil || seen.Steps != 2 || fresh.Info().Key != second.Info().Key {
			t.Errorf("the old session saw %+v and %v, and the new one has %s", seen, err, fresh.Info().Key)
		}
		common, _ = r.Shared(t.Context(), launch.Request{})
		if common.Info().Key != second.Info().Key {
			t.Error("the shared VM is still of the old version")
		}

		old.Close()
		time.Sleep(time.Minute)
		if open, status := r.source.OpenPackages(), r.Status(); !slices.Equal(open, []string{second.Info().Key}) || status.Standby != 2 || status.VMs != 3 {
			t.Errorf("in the end %q are open, in a pool of %+v", open, status)
		}
	})
}
