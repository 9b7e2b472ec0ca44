//go:build linux

package shell

import (
	"os/exec"
	"slices"
	"strings"
	"testing"
)

func TestAShellReadsBackTheSameWords(t *testing.T) {
	words := []string{"plain", "", "two words", "it's", `$HOME "$(exit 1)" \`, "*", "~", "a;b", "#", "päckage", "line\nbreak"}
	printed, err := exec.Command("sh", "-c", `printf '%s\0' `+Join(words...)).Output()
	if got := strings.Split(strings.TrimSuffix(string(printed), "\x00"), "\x00"); err != nil || !slices.Equal(got, words) {
		t.Errorf("the shell read %q, %v", got, err)
	}
}

func TestASuggestionFindsThisProgramAndItsCache(t *testing.T) {
	for _, c := range []struct {
		caller   caller
		withSudo bool
		want     string
	}{
		{caller{program: "/usr/bin/openenvvm", onPath: true}, true, "sudo openenvvm run 'my env'"},
		{caller{program: "/home/a/go/bin/openenvvm", onPath: true}, false, "openenvvm run 'my env'"},
		{caller{program: "/home/a/go/bin/openenvvm", onPath: true}, true, "sudo /home/a/go/bin/openenvvm run 'my env'"},
		{caller{program: "/my tools/openenvvm"}, false, "'/my tools/openenvvm' run 'my env'"},
		{caller{program: "/usr/bin/openenvvm", onPath: true, cache: "/big disk"}, true, "sudo OPENENVVM_CACHE='/big disk' openenvvm run 'my env'"},
	} {
		if got := c.caller.command(c.withSudo, []string{"run", "my env"}); got != c.want {
			t.Errorf("got %s, want %s", got, c.want)
		}
	}
}
