package validate

import (
	"strings"
	"testing"

	"github.com/openenvvm/openenvvm/internal/openenv/player"
	"github.com/openenvvm/openenvvm/internal/text/report"
)

func TestOnlyLastingDifferencesAreReported(t *testing.T) {
	play := func(die, luck, host any) player.Transcript {
		return player.Transcript{{Reply: player.Object{"die": die, "luck": luck, "host": host, "episode_id": host}}}
	}
	alike := []player.Transcript{play(1, "usual", "vm"), play(2, "usual", "vm")}
	lines, aside := differences(play(3, "rare", "box"), func() player.Transcript { return play(4, "usual", "box") }, "Docker", alike, "the VM")
	if lines != `after the reset, host is "box" in Docker and "vm" in the VM` || !strings.Contains(aside, "(die)") {
		t.Errorf("got %q%s", lines, aside)
	}
}

func TestVarietyFindsACounterBesideRandomFields(t *testing.T) {
	for want, observe := range map[report.Status]func(vm, reset int) any{
		report.Warn: func(vm, reset int) any { return player.Object{"task": reset % 2, "noise": vm} },
		report.Pass: func(vm, reset int) any {
			return player.Object{"task": (vm + reset) % 2, "episode_number": reset, "rules": "same"}
		},
	} {
		byVM := make([][]any, varietyVMs)
		for i := range varietyVMs * 6 {
			byVM[i/6] = append(byVM[i/6], observe(i/6, i%6))
		}
		if got := checkVariety(byVM); got.Status != want {
			t.Errorf("got %+v, want %s", got, want)
		}
	}
}

func TestOnlyClocksAndIdsAreLeftOutOfComparisons(t *testing.T) {
	for name, compared := range map[string]bool{
		"sentiment": true, "lifetime_score": true, "centimetres": true,
		"time": false, "execution_time_s": false, "timestamp": false, "startTime": false, "created_at": false, "episode_id": false,
	} {
		if got := len(differing(player.Object{name: 1}, player.Object{name: 2})) == 1; got != compared {
			t.Errorf("%s: compared is %v", name, got)
		}
	}
}
