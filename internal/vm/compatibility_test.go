//go:build linux

package vm

import (
	"maps"
	"os"
	"path/filepath"
	"testing"

	"github.com/openenvvm/openenvvm/internal/store/cache"
	"github.com/openenvvm/openenvvm/internal/vm/qemu"
)

func TestAFitTakesEarlierVersionsButNoLaterOnes(t *testing.T) {
	t.Setenv(cache.Variable, t.TempDir())
	now := Compatibility{protocolPart: "10", hardwarePart: "2", "the package": "a"}
	for want, changes := range map[string][]Compatibility{
		"": {{protocolPart: "9", hardwarePart: "1"}, {protocolPart: "", hardwarePart: "", "openenvvm": "another build"}},
		"there has been a change to the agent's protocol":                 {{protocolPart: "11"}},
		"there has been a change to the package and the virtual hardware": {{hardwarePart: "3", "the package": "b"}},
	} {
		for _, change := range changes {
			earlier := maps.Clone(now)
			maps.Copy(earlier, change)
			if now.Changes(earlier) != want {
				t.Errorf("%v: got %q, want %q", change, now.Changes(earlier), want)
			}
		}
	}
}

func TestAFitThatNamesTheVMMsFileSurvivesAReinstall(t *testing.T) {
	dir := t.TempDir()
	t.Setenv(cache.Variable, t.TempDir())
	t.Setenv("PATH", dir)
	install := func(bytes string) (byFile, byBytes Compatibility) {
		for _, name := range []string{"qemu-system-x86_64", "qemu-system-aarch64"} {
			if os.WriteFile(dir+"/new", []byte(bytes), 0o755) != nil || os.Rename(dir+"/new", filepath.Join(dir, name)) != nil {
				t.Fatal("could not install", name)
			}
		}
		program, err := qemu.Find()
		if err != nil {
			t.Fatal(err)
		}
		key, err := vmmKey(program)
		if err != nil {
			t.Fatal(err)
		}
		return Compatibility{vmmPart: cache.Key(program.Name(), program.Identity(), program.Jail().OwnUser)}, Compatibility{vmmPart: key, protocolPart: "1"}
	}
	byFile, byBytes := install("one build")
	_, reinstalled := install("one build")
	_, upgraded := install("another")
	for _, earlier := range []Compatibility{byFile, byBytes} {
		if same, other := reinstalled.Changes(earlier), upgraded.Changes(earlier); same != "" || other == "" {
			t.Errorf("%v: the same bytes give %q, and others %q", earlier, same, other)
		}
	}
}
