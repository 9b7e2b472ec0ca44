//go:build linux

package memory

import (
	"os"
	"testing"
	"testing/fstest"
)

func TestAvailableIsTheTightestLimit(t *testing.T) {
	for want, files := range map[int64]map[string]string{
		8192: {"self/cgroup": "0::/a\n", "a/memory.max": "max\n"},
		700:  {"self/cgroup": "0::/a/b\n", "a/b/memory.max": "5000\n", "a/memory.max": "1000\n", "a/memory.current": "400\n", "a/memory.stat": "inactive_file 100\n"},
		600:  {"self/cgroup": "4:memory:/not/mounted\n", "memory/memory.limit_in_bytes": "1000\n", "memory/memory.usage_in_bytes": "400\n"},
	} {
		dir, tree := t.TempDir(), fstest.MapFS{"meminfo": {Data: []byte("MemAvailable:  8 kB\n")}}
		for name, text := range files {
			tree[name] = &fstest.MapFile{Data: []byte(text)}
		}
		if err := os.CopyFS(dir, tree); err != nil {
			t.Fatal(err)
		}
		if got := available(dir, dir); got != want {
			t.Errorf("%v gave %d, want %d", files, got, want)
		}
	}
}
