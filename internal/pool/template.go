//go:build linux

package pool

import (
	"context"
	"crypto/rand"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/openenvvm/openenvvm/internal/launch"
	"github.com/openenvvm/openenvvm/internal/pool/instance"
	"github.com/openenvvm/openenvvm/internal/pool/machine"
	"github.com/openenvvm/openenvvm/internal/pool/session"
	"github.com/openenvvm/openenvvm/internal/vm"
)

// How long a template stays open with nothing to do, and how long its last use counts
// towards the standby. Most tasks that have been asked for once are not asked for again.
const (
	keptOpen       = 5 * time.Second
	demandOnce     = 30 * time.Second
	demandRepeated = 10 * time.Minute
)

// requestMark starts the id of a session that no other pool could make again from its id alone.
const requestMark = "7"

// template is one version of one package, with one request's changes. It is the scheduler of its sessions.
// Its fields are under the pool's mutex.
type template struct {
	*Pool
	origin        instance.Origin
	info          machine.Info
	sessionConfig session.Config

	// users are its sessions that have not been closed, and vms its VMs, those that are starting too.
	users         map[*session.Session]bool
	vms, starting int
	// resetting counts those of the starting VMs that are being reset ahead.
	resetting     int
	firstRequests firstRequests
	shared        *session.Session
	prepareShared *sync.Once

	// warm says that a first VM has started, so that there is a snapshot for the others.
	warm bool
	// replaced says that a later version has taken its place as the pool's only package.
	replaced bool
	// backingOff holds its standby back for a moment after a VM failed to start.
	backingOff bool
	taken      int
	// lastTaken is when a session last asked for a VM, and lastBusy when the template last had either.
	lastTaken, lastBusy time.Time
}

// addTemplate is called with mu, or before the pool is shared.
func (p *Pool) addTemplate(source machine.Source) *template {
	t := &template{Pool: p, info: source.Info(), users: map[*session.Session]bool{}, lastBusy: time.Now()}
	t.origin.Source, t.origin.Ended = source, t.forget
	t.sessionConfig = session.Config{Policy: p.config.Policy, Scheduler: t, Source: source, Checkpoints: p.Checkpoints, Metrics: p.Metrics, Log: p.config.Log}
	p.templates[t.info.Key] = t
	// A package that has been replaced will be asked for no more.
	p.recent = slices.DeleteFunc(p.recent, func(old *template) bool {
		return old.info.Request.Package == t.info.Request.Package && old.info.Request.IsPlain() && t.info.Request.IsPlain()
	})
	return t
}

// withTemplate calls use with mu, and with the template of a request.
func (p *Pool) withTemplate(request launch.Request, use func(*template)) error {
	source, err := p.catalogue.Find(request)
	if err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	// A source that is not needed has opened nothing yet.
	t := p.templates[source.Info().Key]
	if t == nil {
		t = p.addTemplate(source)
	}
	use(t)
	return nil
}

func (t *template) newID() string {
	id := strings.ToLower(rand.Text()) + t.config.IDSuffix
	if t != t.only {
		return requestMark + id[1:]
	} else if strings.HasPrefix(id, requestMark) {
		return t.newID()
	}
	return id
}

// newSession is called with mu.
func (t *template) newSession(kind session.Kind, id string) *session.Session {
	s := session.New(&t.sessionConfig, kind, id)
	t.users[s] = true
	return s
}

// start returns a new VM, which keeps the template open.
func (t *template) start(ctx context.Context, how func(context.Context, vm.Output) (machine.Machine, error)) (*instance.Instance, error) {
	t.countVM(1)
	i, err := t.fleet.Start(ctx, &t.origin, how)
	if err != nil {
		t.countVM(-1)
	}
	return i, err
}

func (t *template) countVM(change int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.vms += change
}

func (t *template) made(i *instance.Instance) bool { return i.Origin == &t.origin }

// closeIdleTemplates forgets old demand, gives up the standby VMs that it called for, and closes what is then unused.
func (p *Pool) closeIdleTemplates() {
	if !p.HasOnePackage() {
		p.dropUnwanted()
	}
	p.closeTemplates(func(t *template) bool {
		if len(t.users)+t.vms+t.starting > 0 || slices.Contains(p.recent, t) {
			t.lastBusy = time.Now()
		}
		return time.Since(t.lastBusy) > keptOpen
	})
}

func (p *Pool) dropUnwanted() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.recent = slices.DeleteFunc(p.recent, func(t *template) bool {
		age := time.Since(t.lastTaken)
		return age > demandRepeated || age > demandOnce && t.taken == 1
	})
	wanted := map[*instance.Origin]int{}
	for _, t := range p.recent {
		wanted[&t.origin]++
	}
	p.standby = slices.DeleteFunc(p.standby, func(i *instance.Instance) bool {
		wanted[i.Origin]--
		if wanted[i.Origin] >= 0 {
			return false
		}
		i.Discard(errUnwanted)
		return true
	})
}

// closeTemplates calls isDue with mu. The template of a pool's only package is the catalogue's to close.
func (p *Pool) closeTemplates(isDue func(*template) bool) {
	var due []*template
	p.mu.Lock()
	maps.DeleteFunc(p.templates, func(_ string, t *template) bool {
		if t == p.only || !isDue(t) {
			return false
		}
		due = append(due, t)
		return true
	})
	p.mu.Unlock()
	for _, t := range due {
		if err := t.origin.Source.Close(); err != nil {
			p.config.Log.Warnf("The files of the package %q were left behind: %v", t.info.Request.Package, err)
		}
	}
}
