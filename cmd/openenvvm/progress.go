package main

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/openenvvm/openenvvm/internal/bundle/registry"
)

// progress shows a conversion's stages: as a live line on a terminal, and as
// plain lines elsewhere.
type progress struct {
	*app
	stop chan struct{}

	mu     sync.Mutex
	stage  string
	began  time.Time
	latest string
}

// newProgress starts the display. The caller ends it.
func newProgress(a *app) *progress {
	p := &progress{app: a, stop: make(chan struct{})}
	if a.screen.Live() {
		go p.animate()
	}
	return p
}

func (p *progress) Stage(name string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.stage != "" && p.screen.Live() {
		p.log.Infof("%s (%.1fs)", p.stage, time.Since(p.began).Seconds())
	} else if p.stage != "" {
		p.log.Infof("  done in %.1fs", time.Since(p.began).Seconds())
	}
	p.stage, p.began, p.latest = name, time.Now(), ""
	if name != "" && !p.screen.Live() {
		p.log.Info(name)
	}
}

func (p *progress) Detail(text string) {
	p.setLatest(text)
	if p.screen.Live() {
		p.log.Debug("  ", text)
	} else {
		p.log.Info("  ", text)
	}
}

func (p *progress) Output(line string) {
	p.setLatest(line)
	p.log.Debug("    ", line)
}

// end stops the display. The last stage counts as done only if it succeeded.
func (p *progress) end(succeeded bool) {
	if succeeded {
		p.Stage("")
	}
	close(p.stop)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stage = ""
	p.screen.SetStatus("")
}

func (p *progress) setLatest(text string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.latest = text
}

func (p *progress) animate() {
	ticker := time.NewTicker(120 * time.Millisecond)
	defer ticker.Stop()
	for frame := 0; ; frame++ {
		select {
		case <-p.stop:
			return
		case <-ticker.C:
		}
		p.mu.Lock()
		if p.stage != "" {
			p.screen.SetStatus(fmt.Sprintf("%c %s (%.0fs) %s", `|/-\`[frame%4], p.stage, time.Since(p.began).Seconds(), p.latest))
		}
		p.mu.Unlock()
	}
}

// transferProgress shows a push or a pull.
func (a *app) transferProgress() registry.Progress {
	if !a.screen.Live() {
		return registry.LogProgress(a.log)
	}
	var shown atomic.Int64
	return func(what string, done, total int64) {
		if now := time.Now().UnixMilli() / 100; shown.Swap(now) != now {
			a.screen.SetStatus(registry.Describe(what, done, total))
		}
	}
}
