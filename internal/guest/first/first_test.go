//go:build linux

package first

import (
	"strings"
	"testing"
)

func TestPlaceholdersTakeTheRoomOfTheVariables(t *testing.T) {
	t.Setenv("LD_LIBRARY_PATH", "/lib")
	for _, size := range []int{0, 1, 64<<10 - 12, 64<<10 - 11, 64<<10 - 10, 300 << 10} {
		env := []string{"PATH=/bin", "HOSTNAME=openenvvm", "A=" + strings.Repeat("x", size)}
		if got, want := len(strings.Join(Placeholders(env), "\x00")), len(strings.Join(env, "\x00")); got != want {
			t.Errorf("they take %d bytes for %d", got, want)
		}
	}
}
