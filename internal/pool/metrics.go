//go:build linux

package pool

import (
	"errors"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/openenvvm/openenvvm/internal/openenv"
	"github.com/openenvvm/openenvvm/internal/pool/pressure"
	"github.com/openenvvm/openenvvm/internal/vm"
)

// The causes by which failures are counted.
const (
	causeCapacity = "capacity"
	causeStart    = "vm_start"
	causeLost     = "vm_lost"
	causeExit     = "server_exit"
	causeMemory   = "out_of_memory"
	causeEvicted  = "host_memory"
	causeSocket   = "socket_broken"
)

type metrics struct {
	registry                 *prometheus.Registry
	started, failures        *prometheus.CounterVec
	expired, unreset         prometheus.Counter
	wait, reset, step, pause prometheus.Histogram
}

func newMetrics(p *Pool) *metrics {
	m := &metrics{registry: prometheus.NewRegistry()}
	m.registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	factory := promauto.With(prometheus.WrapRegistererWithPrefix("openenvvm_", m.registry))
	gauge := func(name, help string, read func(Status) int) {
		factory.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help}, func() float64 { return float64(read(p.Status())) })
	}
	gauge("sessions", "Sessions that have a place.", func(s Status) int { return s.Sessions })
	gauge("max_sessions", "Places for sessions.", func(s Status) int { return s.MaxSessions })
	gauge("queued_sessions", "Sessions that wait for a place.", func(s Status) int { return s.Queued })
	gauge("standby_vms", "VMs that stand by.", func(s Status) int { return s.Standby })
	gauge("vms", "All VMs.", func(s Status) int { return s.VMs })
	gauge("vm_memory_bytes", "Private memory of all VMs and their VMMs.", func(s Status) int { return int(s.MemoryBytes) })
	factory.NewGaugeFunc(prometheus.GaugeOpts{Name: "session_load", Help: "Sessions and their queue, as a share of the places."}, func() float64 {
		s := p.Status()
		return float64(s.Sessions+s.Queued) / float64(s.MaxSessions)
	})

	histogram := func(name, help string) prometheus.Histogram {
		return factory.NewHistogram(prometheus.HistogramOpts{Name: name, Help: help, Buckets: prometheus.ExponentialBuckets(0.00025, 2, 20)})
	}
	m.wait = histogram("time_to_vm_seconds", "Time from having a place to having a running VM.")
	m.reset = histogram("reset_seconds", "Time that the server took over a reset on a socket.")
	m.step = histogram("step_seconds", "Time that the server took over a step or a tool call.")
	m.pause = histogram("fork_pause_seconds", "Time that a VM was paused for a fork or a checkpoint.")

	m.started = factory.NewCounterVec(prometheus.CounterOpts{Name: "sessions_total", Help: "Sessions that were given a place."}, []string{"kind"})
	m.failures = factory.NewCounterVec(prometheus.CounterOpts{Name: "failures_total", Help: "Refused sessions and lost episodes."}, []string{"cause"})
	m.expired = factory.NewCounter(prometheus.CounterOpts{Name: "expired_sessions_total", Help: "Sessions ended for being idle."})
	m.unreset = factory.NewCounter(prometheus.CounterOpts{Name: "unreset_steps_total", Help: "Steps in sessions that were never reset."})
	// A series that starts at zero lets an alert see its first rise.
	for _, cause := range []string{causeCapacity, causeStart, causeLost, causeExit, causeMemory, causeEvicted, causeSocket} {
		m.failures.WithLabelValues(cause)
	}
	return m
}

// Metrics returns the pool's metrics, with those of the process.
func (p *Pool) Metrics() prometheus.Gatherer { return p.metrics.registry }

// ObserveStep records the time of a step that was sent over HTTP.
func (p *Pool) ObserveStep(took time.Duration) { p.metrics.step.Observe(took.Seconds()) }

func (m *metrics) fail(cause string) { m.failures.WithLabelValues(cause).Inc() }

func (m *metrics) observe(request openenv.Request, took time.Duration) {
	if request.Type == "reset" {
		m.reset.Observe(took.Seconds())
	} else if request.Type == "step" || request.Call.Method == "tools/call" {
		m.step.Observe(took.Seconds())
	}
}

func causeOf(death error) string {
	var exit *vm.ExitError
	switch {
	case errors.As(death, new(*pressure.EvictedError)):
		return causeEvicted
	case !errors.As(death, &exit):
		return causeLost
	case exit.OutOfMemory:
		return causeMemory
	}
	return causeExit
}
