//go:build linux

package guest

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/openenvvm/openenvvm/internal/guest/first"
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
		if got := isInit(first.Launch{Program: args[0], Args: args}); got != want {
			t.Errorf("%s: got %v", command, got)
		}
	}
}
