package launch

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	logtest "github.com/sirupsen/logrus/hooks/test"

	"github.com/openenvvm/openenvvm/internal/guest/agent"
)

func TestABootIsNeverSilentForLong(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 328*time.Second)
		defer cancel()
		var seconds []int
		everySoOften(ctx, func(elapsed time.Duration) { seconds = append(seconds, int(elapsed.Seconds())) })
		if want := []int{5, 10, 15, 20, 25, 30, 35, 40, 50, 60, 75, 90, 110, 135, 165, 195, 225, 255, 285, 315}; !slices.Equal(seconds, want) {
			t.Errorf("it reported at %v", seconds)
		}
	})
}

func TestAGuestIsDescribedByWhatHoldsItUp(t *testing.T) {
	roomy, listening := agent.Status{AvailableMiB: 100}, agent.Status{AvailableMiB: 100, Listeners: []netip.AddrPort{netip.MustParseAddrPort("0.0.0.0:7000")}}
	for want, got := range map[string]string{
		"only 3 MiB":                 describeStart(agent.Status{AvailableMiB: 3}, 0, []string{"torch"}),
		"importing openenv > gradio": describeStart(roomy, 0, []string{"openenv", "gradio"}),
		"listens on port 7000":       describeStart(listening, time.Minute, nil),
		"idle for 1m0s":              describeStart(roomy, time.Minute, nil),
		"is busy":                    describeStart(roomy, 0, nil),
	} {
		if !strings.Contains(got, want) {
			t.Errorf("%q is missing from %q", want, got)
		}
	}
}

func TestOnlyAnImportThatTakesMuchOfTheStartUpIsBlamed(t *testing.T) {
	for notes, want := range map[string]string{
		"7 10.00 openenv\n7 40.00 openenv gradio\n7 20.00 openenv gradio pandas\n": "gradio",
		"7 60.00 mine torch\n7 5.00 mine\n":                                        "torch",
		"7 70.00 openenv\n7 20.00 openenv fastmcp\n":                               "",
		"7 30.00 torch\n8 30.00 torch\n9 30.00 torch\n":                            "",
		"7 90.00 \x1b[2J\nnonsense\n":                                              "",
	} {
		var imports importTimes
		imports.add(notes, time.Now())
		if got, _ := imports.dominant(100 * time.Second); got != want {
			t.Errorf("%q blames %q, want %q", notes, got, want)
		}
	}
}

func TestAdviceOnAnImportIsGivenOnce(t *testing.T) {
	advisedImports.Clear()
	var imports importTimes
	imports.add("7 60.00 openenv gradio\n", time.Now())
	log, logged := logtest.NewNullLogger()
	for range 2 {
		adviseOnImports(log, imports, 100*time.Second)
	}
	if all := logged.AllEntries(); len(all) != 1 || !strings.Contains(all[0].Message, "gradio took 60s of the server's 100s") || !strings.Contains(all[0].Message, "uninstall gradio") {
		t.Errorf("it logged %v", all)
	}
}

// pipeGuest gives each task a connection on which nothing comes.
type pipeGuest struct{ life context.Context }

func (g pipeGuest) Life() context.Context { return g.life }

func (pipeGuest) Open(context.Context, agent.Task) (net.Conn, error) {
	conn, _ := net.Pipe()
	return conn, nil
}

func TestAVisitWaitsForTheKernelAndHoldsUpTheSnapshot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var v visits
		life, die := context.WithCancel(t.Context())
		defer die()
		time.AfterFunc(time.Second, func() { v.admit(pipeGuest{life}) })
		conn, err := v.open(t.Context(), agent.Task{})
		if err != nil || !v.happened() {
			t.Fatalf("the visit gave %v", err)
		}
		ended := v.refuse()
		if _, err := v.open(t.Context(), agent.Task{}); !errors.Is(err, errBootOver) {
			t.Errorf("a late visit gave %v", err)
		}
		select {
		case <-ended:
			t.Error("the snapshot did not wait")
		case <-time.After(time.Hour):
		}
		die()
		if _, err := conn.Read(make([]byte, 1)); err == nil {
			t.Error("the connection outlasted the guest")
		}
		_ = conn.Close()
		<-ended
	})
}
