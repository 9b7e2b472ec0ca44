//go:build linux

package cgroup

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestAScopeOfOurOwnEscapesNoLimit(t *testing.T) {
	const login, terminal = "user.slice/user-7.slice/session-1.scope", "user.slice/user-7.slice/user@7.service/app.slice/terminal.scope"
	for _, c := range []struct{ own, limited, slice, refusal string }{
		{own: login, slice: "user-7.slice"},
		{own: login, limited: "user.slice/user-7.slice", slice: "user-7.slice"},
		{own: login, limited: login, refusal: "session-1.scope has limits"},
		{own: terminal, slice: "user-7.slice"},
		{own: terminal, limited: filepath.Dir(terminal), refusal: "app.slice has limits"},
		{own: "init.scope"},
		{own: "system.slice/trainer.service", refusal: "trainer.service has no cgroup to pass on"},
	} {
		root := t.TempDir()
		if err := os.MkdirAll(filepath.Join(root, c.own), 0o755); err != nil {
			t.Fatal(err)
		}
		for dir, limit := range map[string]string{c.own + "/cpu.max": "max 100000\n", c.limited + "/memory.max": "1000\n"} {
			if err := os.WriteFile(filepath.Join(root, dir), []byte(limit), 0o644); err != nil {
				t.Fatal(err)
			}
		}
		slice, err := sliceFor(filepath.Join(root, c.own), true)
		if slice != c.slice || (err == nil) != (c.refusal == "") || err != nil && !strings.Contains(err.Error(), c.refusal) {
			t.Errorf("%+v: got %q and %v", c, slice, err)
		}
	}
}
