//go:build linux

package e2b

import (
	"cmp"
	"context"
	"math"
	"net/http"
	"strconv"
	"sync"
	"time"

	"github.com/openenvvm/openenvvm/internal/guest/agent"
)

const (
	maxSamples = 720
	// firstInterval is the time over which the first sample measures CPU use.
	firstInterval = 100 * time.Millisecond
)

type sample struct {
	Timestamp     time.Time `json:"timestamp"`
	TimestampUnix int64     `json:"timestampUnix"`
	CPUCount      int       `json:"cpuCount"`
	CPUUsedPct    float64   `json:"cpuUsedPct"`
	MemUsed       int64     `json:"memUsed"`
	MemTotal      int64     `json:"memTotal"`
	MemCache      int64     `json:"memCache"`
	DiskUsed      int64     `json:"diskUsed"`
	DiskTotal     int64     `json:"diskTotal"`
}

// metrics holds a sandbox's samples. They are taken only on request, so that they never wake an idle guest.
type metrics struct {
	mu      sync.Mutex
	last    agent.Load
	samples []sample
}

func (b *sandbox) load(ctx context.Context) (agent.Load, error) {
	return agent.Only(ask[agent.Load](ctx, b, agent.Task{User: "0", Path: &agent.PathOp{Verb: agent.PathLoad, Path: "/"}}))
}

// takeSample adds a sample. The caller holds the metrics' lock.
func (b *sandbox) takeSample(ctx context.Context) (err error) {
	m, now := &b.metrics, fromNow(0)
	if len(m.samples) == 0 {
		if m.last, err = b.load(ctx); err != nil {
			return err
		}
		time.Sleep(firstInterval)
	}
	load, err := b.load(ctx)
	if err != nil {
		return err
	}
	busy, idle := float64(load.BusyTicks-m.last.BusyTicks), float64(load.IdleTicks-m.last.IdleTicks)
	m.last, m.samples = load, append(m.samples[max(len(m.samples)+1-maxSamples, 0):], sample{
		Timestamp: now, TimestampUnix: now.Unix(), CPUCount: b.notes.Load().VCPUs, CPUUsedPct: 100 * busy / max(busy+idle, 1),
		MemUsed: load.MemoryUsed, MemTotal: load.Memory, MemCache: load.MemoryCache, DiskUsed: load.DiskUsed, DiskTotal: load.Disk,
	})
	return nil
}

func getMetrics(_ http.ResponseWriter, r *http.Request, b *sandbox) (any, error) {
	query := r.URL.Query()
	start, badStart := strconv.ParseInt(cmp.Or(query.Get("start"), "0"), 10, 64)
	end, badEnd := strconv.ParseInt(cmp.Or(query.Get("end"), strconv.Itoa(math.MaxInt64)), 10, 64)
	if badStart != nil || badEnd != nil {
		return nil, badRequest("give start and end in whole seconds since 1970")
	}
	b.metrics.mu.Lock()
	defer b.metrics.mu.Unlock()
	if !b.notes.Load().isPaused() {
		if err := b.takeSample(r.Context()); err != nil {
			return nil, err
		}
	}
	samples := []sample{}
	for _, one := range b.metrics.samples {
		if start <= one.TimestampUnix && one.TimestampUnix <= end {
			samples = append(samples, one)
		}
	}
	return samples, nil
}
