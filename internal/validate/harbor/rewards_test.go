package harbor

import (
	"errors"
	"testing"
)

func TestRewardsAreReadAsHarborReadsThem(t *testing.T) {
	for _, c := range []struct {
		file, text, want string
		headline         float64
	}{
		{rewardText, " 0.5\r\n", "0.5", 0.5},
		{rewardJSON, `{"reward": 1, "time": 40}`, "reward 1, time 40", 1},
		{rewardJSON, `{"b": true, "a": 0}`, "a 0, b 1", 0.5},
	} {
		if got, err := parseRewards(c.file, []byte(c.text)); err != nil || got.String() != c.want || got.Headline() != c.headline {
			t.Errorf("%q gave %v, %v", c.text, got, err)
		}
	}
	for _, c := range [][2]string{{rewardText, ""}, {rewardText, "nan"}, {rewardText, "1\n1"}, {rewardJSON, "1"}, {rewardJSON, "{}"}, {rewardJSON, `{"a": "1"}`}} {
		if _, err := parseRewards(c[0], []byte(c[1])); !errors.Is(err, ErrNoReward) {
			t.Errorf("%q gave %v", c[1], err)
		}
	}
}
