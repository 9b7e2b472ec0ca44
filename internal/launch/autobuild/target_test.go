package autobuild

import (
	"os"
	"testing"
	"testing/fstest"
)

func TestSourcesAreToldFromPackages(t *testing.T) {
	t.Chdir(t.TempDir())
	files := fstest.MapFS{}
	for _, name := range []string{
		"env/openenv.yaml", "env/old.microvm/rootfs.ext4", "nested/server/Dockerfile", "task/task.toml",
		"whole/rootfs.ext4", "damaged.microvm/Dockerfile", "packages/a.microvm/rootfs.ext4", "packages/requirements.txt", "plain/requirements.txt",
	} {
		files[name] = &fstest.MapFile{}
	}
	if err := os.CopyFS(".", files); err != nil {
		t.Fatal(err)
	}
	for target, want := range map[string]bool{
		"env": true, "nested": true, "task": true, "plain": true, "docker:my-env:1": true, "hf:org/space": true, "https://git.example/env.git": true,
		"whole": false, "damaged.microvm/": false, "packages": false, "missing": false, "env/openenv.yaml": false, "oci:registry.example/env:1": false,
	} {
		if IsSource(target) != want {
			t.Errorf("whether %s is a source should be %t", target, want)
		}
	}
}
