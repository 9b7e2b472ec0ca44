//go:build linux

package reseed

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestImportsAreNotedOnlyWhileTheFileExists(t *testing.T) {
	dir := t.TempDir()
	libraries, notes := filepath.Join(dir, "site-packages"), filepath.Join(dir, "notes")
	check(t, os.Mkdir(libraries, 0o755))
	const slow = "import time\nfor name in ('colorsys', 'bisect', 'heapq'):\n    time.sleep(0.15)\n    __import__(name)\n"
	for name, text := range map[string]string{"outer": "import inner\n", "inner": slow, "late": "import time; time.sleep(0.15); import struct\n"} {
		check(t, os.WriteFile(filepath.Join(libraries, name+".py"), []byte(text), 0o644))
	}
	TakeImports(notes)
	p := startPython(t, fmt.Sprintf("import sys; sys.path.append(%q); sitecustomize.IMPORTS_FILE = %q\nimport outer; print(); input(); import late; print()", libraries, notes))
	p.line()
	if taken := TakeImports(notes); strings.Count(taken, " outer inner\n") < 2 || !strings.HasPrefix(taken, fmt.Sprint(p.pid, " ")) {
		t.Errorf("the notes are %q", taken)
	}
	if again := TakeImports(notes); again != "" {
		t.Errorf("a second look found %q", again)
	}
	check(t, os.Remove(notes))
	p.next()
	if _, err := os.Stat(notes); err == nil {
		t.Error("the hook made the file again")
	}
}
