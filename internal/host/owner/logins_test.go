package owner

import (
	"os"
	"strings"
	"testing"
	"testing/fstest"
)

func TestTheCallersLoginsAreUsedOnlyWhereRootHasNone(t *testing.T) {
	home := func(dockerConfig string) string {
		dir := t.TempDir()
		if err := os.CopyFS(dir, fstest.MapFS{".docker/config.json": {Data: []byte(dockerConfig)}, ".cache/huggingface/token": {}}); err != nil {
			t.Fatal(err)
		}
		return dir
	}
	for name, c := range map[string]struct {
		theirs, own, set string
		docker, hub      bool
	}{
		"root has none":        {home(`{"auths": {}}`), t.TempDir(), "", true, true},
		"root has its own":     {home(`{"auths": {}}`), home(`{}`), "", false, false},
		"the caller has none":  {t.TempDir(), t.TempDir(), "", false, false},
		"they are in keyrings": {home(`{"credsStore": "pass"}`), t.TempDir(), "", false, true},
		"others are named":     {home(`{}`), t.TempDir(), "/named", false, false},
	} {
		t.Setenv("DOCKER_CONFIG", c.set)
		t.Setenv("HF_TOKEN_PATH", c.set)
		t.Setenv("HF_HOME", "")
		adoptLogins(c.theirs, c.own)
		if docker, hub := os.Getenv("DOCKER_CONFIG"), os.Getenv("HF_TOKEN_PATH"); strings.HasPrefix(docker, c.theirs) != c.docker || strings.HasPrefix(hub, c.theirs) != c.hub {
			t.Errorf("%s: got %q and %q", name, docker, hub)
		}
	}
}
