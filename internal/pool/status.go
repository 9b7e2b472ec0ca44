//go:build linux

package pool

import (
	"maps"
	"slices"
	"time"
)

// Status is a look at a pool.
type Status struct {
	Phase       Phase  `json:"phase"`
	Environment string `json:"environment"`
	VMM         string `json:"vmm"`
	Emulated    bool   `json:"emulated"`

	Sessions    int `json:"sessions"`
	MaxSessions int `json:"max_sessions"`
	Queued      int `json:"queued"`
	Size        int `json:"size"`
	Standby     int `json:"standby"`
	Starting    int `json:"starting"`
	// VMs includes the standby, the shared VM and those that are closing.
	VMs         int   `json:"vms"`
	MemoryBytes int64 `json:"memory_bytes"`
}

// Status looks at the pool.
func (p *Pool) Status() Status {
	p.mu.Lock()
	defer p.mu.Unlock()
	return Status{
		Phase: p.phase, Environment: p.info.Environment, VMM: p.info.VMM, Emulated: p.info.Emulated,
		Sessions: len(p.sessions), MaxSessions: p.limit, Queued: len(p.queue),
		Size: p.config.Size, Standby: len(p.standby), Starting: p.starting, VMs: len(p.live), MemoryBytes: p.usedBytes,
	}
}

// Phase returns where the pool is in its life.
func (p *Pool) Phase() Phase {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.phase
}

// Sessions returns the sessions that have a place, oldest first.
func (p *Pool) Sessions() []*Session {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.SortedFunc(maps.Values(p.sessions), func(a, b *Session) int { return a.created.Compare(b.created) })
}

// Description is a look at a session.
type Description struct {
	ID   string `json:"id"`
	Kind Kind   `json:"kind"`
	// State is "starting", "running" or "failed".
	State    string    `json:"state"`
	Attached bool      `json:"attached"`
	Created  time.Time `json:"created"`
	LastUsed time.Time `json:"last_used"`
	Resets   int       `json:"resets"`
	Steps    int       `json:"steps"`
	// PID is that of the session's VMM, while it runs.
	PID int `json:"pid,omitempty"`
}

// Describe looks at the session.
func (s *Session) Describe() Description {
	s.mu.Lock()
	defer s.mu.Unlock()
	d := Description{
		ID: s.ID, Kind: s.Kind, Attached: s.attached() != nil,
		Created: s.created, LastUsed: s.lastUsed, Resets: s.episode.Resets, Steps: s.episode.Steps,
	}
	switch {
	case s.guest == nil && !s.adopted:
		d.State = "starting"
	case s.guest == nil || s.guest.vm.Life().Err() != nil:
		d.State = "failed"
	default:
		d.State, d.PID = "running", s.guest.vm.PID()
	}
	return d
}
