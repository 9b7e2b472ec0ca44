package task

import (
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/openenvvm/openenvvm/internal/openenv"
)

func write(t *testing.T, dir string, files map[string]string) string {
	for name, text := range files {
		path := filepath.Join(dir, name)
		if os.MkdirAll(filepath.Dir(path), 0o755) != nil || os.WriteFile(path, []byte(text), 0o644) != nil {
			t.Fatal("cannot write ", path)
		}
	}
	return dir
}

func TestATaskIsRead(t *testing.T) {
	offline := openenv.Network{Restricted: true}
	for text, want := range map[string]Task{
		"": {},
		"\ufeff[environment]\r\ncpus = 0.5\r\nmemory_mb = 2048\r\nworkdir = '/app'\r\ndocker_image = 'a:1'": {Image: "a:1", WorkingDir: "/app", Manifest: openenv.Manifest{VCPUs: 1, MemoryMiB: 2048}},
		"[environment]\nmemory = '2G'\nstorage = '10G'\nallow_internet = false":                             {Manifest: openenv.Manifest{MemoryMiB: 2048, DiskMiB: 10240, Network: offline}},
		"[environment]\nnetwork_mode = 'allowlist'\nallowed_hosts = ['a.example']":                          {Manifest: openenv.Manifest{Network: openenv.Network{Restricted: true, AllowedHosts: []string{"a.example"}}}},
		"[environment.env]\nA = 'a $b'\nB = '${HOME}'\nC = '${HOME:-x}'\nD = 1":                             {Env: []string{"A=a $b", "C=x", "D=1"}, Unset: []string{"B"}},
	} {
		got, err := Read(write(t, t.TempDir(), map[string]string{ConfigFile: text}))
		if diff := cmp.Diff(want, got); diff != "" || err != nil {
			t.Errorf("%q: %v\n%s", text, err, diff)
		}
	}
	for text, want := range map[string]string{
		"a = 1\n[environment":                     "line 2",
		"[environment]\nnetwork_mode = 'nonet'":   "network_mode",
		"[environment]\nallow_internet = 'false'": "line 2",
		"[environment]\nmemory_mb = 'lots'":       "memory_mb",
		"[environment]\nos = 'windows'":           "Linux only",
	} {
		if _, err := Read(write(t, t.TempDir(), map[string]string{ConfigFile: text})); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gave %v", text, err)
		}
	}
}

func TestTasksAreFoundOnlyBelowAFolderThatIsNoEnvironment(t *testing.T) {
	dir := write(t, t.TempDir(), map[string]string{"a/task.toml": "", "a/steps/b/task.toml": "", "x/same/task.toml": "", "y/same/task.toml": "", ".git/c/task.toml": ""})
	if got := slices.Sorted(maps.Keys(Find(dir))); !slices.Equal(got, []string{"a", "x__same", "y__same"}) {
		t.Errorf("found %v", got)
	}
	if len(Find(dir+"/a"))+len(Find(write(t, dir, map[string]string{"server/Dockerfile": ""}))) > 0 {
		t.Error("a task or an environment was taken for a set")
	}
}

func TestTheDigestFollowsWhatThePackageIsMadeFrom(t *testing.T) {
	dir := write(t, t.TempDir(), map[string]string{ConfigFile: ""})
	for _, change := range []struct {
		name   string
		counts bool
	}{{"environment/Dockerfile", true}, {"environment/Dockerfile", false}, {"tests/test.sh", false}, {"environment/sub/file", true}, {ConfigFile, true}} {
		before, _ := Digest(dir)
		if after, err := Digest(write(t, dir, map[string]string{change.name: "new"})); err != nil || (after != before) != change.counts {
			t.Errorf("%+v: %v", change, err)
		}
	}
}
