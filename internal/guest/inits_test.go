//go:build linux

package guest

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestInitsAreRecognised(t *testing.T) {
	script := filepath.Join(t.TempDir(), "start")
	if err := os.WriteFile(script, []byte("#!/bin/sh\nif test \"$$\" -ne 1; then exit 1; fi\n"), 0o755); err != nil {
		t.Fatal(err)
	}
	for command, want := range map[string]bool{
		"/init": true, "/sbin/init": true, "/usr/bin/tini|--|python": true, script: true,
		"/bin/sh|-c|[ $$ = 1 ] || exit 100": true, "/bin/sh|-c|[[ ${$} != '1' ]]": true,
		"/init.sh": false, "/bin/python|init": false, "/bin/sh|-c|echo $$ >pid": false, "/bin/sh|-c|[ $$ = 12 ]": false,
	} {
		args := strings.SplitN(command, "|", 3)
		if got := isInit(launch{Program: args[0], Args: args}); got != want {
			t.Errorf("%s: got %v", command, got)
		}
	}
}

func TestPlaceholdersTakeTheRoomOfTheVariables(t *testing.T) {
	t.Setenv("LD_LIBRARY_PATH", "/lib")
	for _, size := range []int{0, 1, 64<<10 - 12, 64<<10 - 11, 64<<10 - 10, 300 << 10} {
		env := []string{"PATH=/bin", "HOSTNAME=openenvvm", "A=" + strings.Repeat("x", size)}
		if got, want := len(strings.Join(placeholders(env), "\x00")), len(strings.Join(env, "\x00")); got != want {
			t.Errorf("they take %d bytes for %d", got, want)
		}
	}
}
