//go:build linux

package test

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"path/filepath"
	"regexp"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/openenvvm/openenvvm/internal/docker"
	"github.com/openenvvm/openenvvm/internal/episode"
	"github.com/openenvvm/openenvvm/internal/openenv"
)

var (
	benchSource = flag.String("source", "", "the environment to measure, instead of envs/tictactoe_env")
	benchCrowd  = flag.Int("clients", 64, "how many clients BenchmarkCrowd connects")
	benchRuns   = flag.Int("runs", 5, "how many interleaved runs each median is of")
)

var measured = sync.OnceValue(func() *fixture {
	if *benchSource == "" {
		return boardEnv
	}
	return newFixture(filepath.Base(*benchSource), folder(*benchSource))
})

// timings are the samples of each row of a benchmark.
type timings map[string][]time.Duration

func (t timings) time(row string, work func()) {
	began := time.Now()
	work()
	t[row] = append(t[row], time.Since(began))
}

func (t timings) median(row string) float64 {
	return slices.Sorted(slices.Values(t[row]))[len(t[row])/2].Seconds()
}

// report gives each row's median, and the ratios of pairs of rows.
func (t timings) report(b *testing.B, pairs ...[2]string) {
	b.ReportMetric(0, "ns/op")
	for _, row := range slices.Sorted(maps.Keys(t)) {
		b.Logf("%-12s median %9.2f ms, from %.2f to %.2f, of %d", row, 1000*t.median(row), 1000*slices.Min(t[row]).Seconds(), 1000*slices.Max(t[row]).Seconds(), len(t[row]))
	}
	for _, pair := range pairs {
		b.ReportMetric(t.median(pair[0])/t.median(pair[1]), pair[0]+"/"+pair[1])
	}
}

// player is a session with a server, and its episode so far.
type player struct {
	b       *testing.B
	profile episode.Profile
	session episode.Session
	turns   episode.Transcript
}

func serverOf(client *openenv.Client) episode.Server {
	return episode.Server{Client: client, Life: context.Background(), Timeout: patience()}
}

func join(b *testing.B, profile episode.Profile, client *openenv.Client) *player {
	session, err := profile.Open(b.Context(), serverOf(client))
	check(b, err)
	return &player{b: b, profile: profile, session: session}
}

func (p *player) reset() *player {
	p.turns = episode.Transcript{p.profile.Reset(p.b.Context(), p.session, nil)}
	check(p.b, p.turns.Last().Err)
	return p
}

// step plays the first move of an episode.
func (p *player) step() {
	turn, _ := p.profile.Step(p.b.Context(), p.session, episode.Plan{}, p.turns)
	check(p.b, turn.Err)
}

func (p *player) leave() { p.session.Close(p.b.Context()) }

// warmPool takes the snapshot, and learns how to play.
func warmPool(b *testing.B, size int) (poolProcess, episode.Profile) {
	p := startPool(b, measured(), "--size", fmt.Sprint(size))
	client := openenv.NewClient(p.create().URL)
	defer client.Close()
	profile, err := episode.Discover(b.Context(), serverOf(client))
	check(b, err)
	p.delete(get[sessions](b, p.base+"/_vm/sessions").Sessions[0].ID)
	p.settle(size)
	b.Log(p.await(`\((\w+), ready`)[1], "on", cpuName(b))
	return p, profile
}

func cpuName(b *testing.B) string {
	return regexp.MustCompile(`model name\s*: (.*)|$`).FindStringSubmatch(read(b, "/proc/cpuinfo"))[1]
}

// BenchmarkFirstReset times from asking for an environment to its first reset's reply.
func BenchmarkFirstReset(b *testing.B) {
	pool, profile := warmPool(b, 1)
	pkg, rows := measured().path(b), timings{}
	engine, err := docker.Connect(b.Context())
	check(b, err)
	defer engine.Close()
	var listener netip.AddrPort
	for range *benchRuns {
		var container *docker.Container
		rows.time("docker", func() {
			container, err = engine.Run(b.Context(), docker.Run{Image: imageOf(b, pkg), Offline: true})
			check(b, err)
			// Reading the list of listeners is slow, so later runs only knock.
			eventually(b, "the container to listen", func() bool {
				if !listener.IsValid() {
					listener = cmp.Or(container.Listeners()...)
					return listener.IsValid()
				}
				conn, err := container.Dial(b.Context(), listener)
				return err == nil && conn.Close() == nil
			})
			join(b, profile, openenv.NewDialClient(func(ctx context.Context) (net.Conn, error) { return container.Dial(ctx, listener) })).reset()
		})
		check(b, container.Close())

		run := vmCommand(b, "run", pkg)
		rows.time("run", func() { join(b, profile, openenv.NewClient(run.start().url())).reset() })
		run.signal(syscall.SIGTERM)
		run.signal(syscall.SIGINT)
		run.wait()

		var first *player
		rows.time("standby", func() { first = join(b, profile, openenv.NewClient(pool.base)).reset() })
		first.leave()
		pool.settle(1)
	}
	rows.report(b, [2]string{"docker", "run"}, [2]string{"docker", "standby"})
}

// BenchmarkStep sets a step through the gateway against one through run's plain relay.
func BenchmarkStep(b *testing.B) {
	pool, profile := warmPool(b, 0)
	relayed := vmCommand(b, "run", measured().path(b)).start().url()
	rows := timings{}
	players := map[string]*player{"gateway": join(b, profile, openenv.NewClient(pool.base)), "run": join(b, profile, openenv.NewClient(relayed))}
	for range 100 * *benchRuns {
		for row, p := range players {
			rows.time(row, p.reset().step)
		}
	}
	rows.report(b, [2]string{"gateway", "run"})
}

// BenchmarkFork times a fork and a restore to their first replies, and the parent's pauses.
func BenchmarkFork(b *testing.B) {
	pool, profile := warmPool(b, 0)
	rows := timings{}
	for range *benchRuns {
		var parent session
		var played *player
		rows.time("restore", func() {
			parent = pool.create()
			played = join(b, profile, openenv.NewClient(parent.URL)).reset()
		})
		pause := func(row string, fork func()) {
			const total = "openenvvm_fork_pause_seconds_sum"
			before := pool.metric(total)
			fork()
			rows[row] = append(rows[row], time.Duration((pool.metric(total)-before)*float64(time.Second)))
			for _, s := range get[sessions](b, pool.base+"/_vm/sessions").Sessions[1:] {
				pool.delete(s.ID)
			}
			eventually(b, "the children to go", func() bool { return pool.status().VMs == 1 })
		}
		pause("pause1", func() {
			rows.time("fork", func() {
				child := join(b, profile, openenv.NewClient(pool.fork(parent.ID, "")[0].URL))
				child.turns = played.turns
				child.step()
			})
		})
		pause("pause16", func() { pool.fork(parent.ID, `{"count":16}`) })
		pool.delete(parent.ID)
		pool.settle(0)
	}
	rows.report(b, [2]string{"fork", "restore"}, [2]string{"pause16", "pause1"})
}

// BenchmarkCrowd has many stock clients, all connected at once, each play a board game to its end.
func BenchmarkCrowd(b *testing.B) {
	pool, _ := warmPool(b, 8)
	b.Log(python(b, "testdata/crowd.py", pool.base, fmt.Sprint(*benchCrowd)))
}
