package convert

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/openenvvm/openenvvm/internal/convert/source"
	"github.com/openenvvm/openenvvm/internal/openenv"
)

func TestFindRecipe(t *testing.T) {
	type files = map[string]string
	for name, c := range map[string]struct {
		files files
		// want is the Dockerfile and the context, or else part of the generated text or of the error.
		want string
	}{
		"the root's first":        {files{"env/Dockerfile": "", "env/server/Dockerfile": ""}, "env/Dockerfile in env"},
		"one that can be built":   {files{"env/Dockerfile": "COPY gone /", "env/server/Dockerfile": "COPY server /"}, "env/server/Dockerfile in env"},
		"its own folder":          {files{"env/server/Dockerfile": "COPY app.py /", "env/server/app.py": ""}, "env/server/Dockerfile in env/server"},
		"the repository's root":   {files{"env/Dockerfile": "COPY src /", "src/x": "", ".git": ""}, "env/Dockerfile in ."},
		"a root that names it":    {files{"env/Dockerfile": "COPY env/ src /", "src/x": ""}, "env/Dockerfile in ."},
		"no stranger's folder":    {files{"env/Dockerfile": "COPY secrets /", "secrets": ""}, "env/Dockerfile in env"},
		"a nested environment":    {files{"env/a/server/dockerfile": "COPY . /", "env/a/openenv.yaml": ""}, "env/a/server/dockerfile in env/a"},
		"the manifest's":          {files{"env/Dockerfile": "", "env/b/D": "", "env/openenv.yaml": "validation: {execution: {dockerfile: b/D, context: b}}"}, "env/b/D in env/b"},
		"a manifest that escapes": {files{"env/Dockerfile": "", "env/openenv.yaml": "validation: {execution: {context: ..}}"}, "env/Dockerfile in env"},
		"several below":           {files{"env/a/Dockerfile": "", "env/b/Dockerfile": ""}, "give one environment's folder"},
		"a project":               {files{"env/pyproject.toml": "[project]", "env/server/app.py": "app = x"}, "RUN uv sync"},
		"a wrong app":             {files{"env/requirements.txt": "", "env/main.py": "app = x", "env/openenv.yaml": "app: server.app:app"}, `"uvicorn","main:app"`},
		"no app":                  {files{"env/requirements.txt": ""}, "no app"},
	} {
		root, _ := filepath.EvalSymlinks(t.TempDir())
		for name, text := range c.files {
			path := filepath.Join(root, name)
			if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text), 0o644)); err != nil {
				t.Fatal(err)
			}
		}
		conv := &conversion{source: source.Source{Location: filepath.Join(root, "env")}}
		conv.tree, _ = conv.source.Fetch(t.Context(), "", nil)
		conv.manifest, _ = openenv.ReadManifest(conv.tree.Dir)
		r, err := conv.findRecipe()
		dockerfile, _ := filepath.Rel(root, r.dockerfile)
		context, _ := filepath.Rel(root, r.context)
		if got := filepath.ToSlash(dockerfile + " in " + context); r.dockerfile != "" && got != c.want || r.dockerfile == "" && !strings.Contains(fmt.Sprint(string(r.text), err), c.want) {
			t.Errorf("%s: got %s, %q, %v; want %s", name, got, r.text, err, c.want)
		}
	}
}

func TestProxyOnLoopbackReachesOnlyTheHostsNetwork(t *testing.T) {
	t.Setenv("HTTPS_PROXY", "http://me:pw@localhost:3128")
	t.Setenv("HTTP_PROXY", "http://proxy.example:3128")
	for network, want := range map[string]bool{"": false, "host": true} {
		args := (&conversion{Options: Options{BuildNetwork: network}}).proxyArgs()
		if (args["HTTPS_PROXY"] != "") != want || args["HTTP_PROXY"] == "" {
			t.Errorf("the network %q got %v", network, args)
		}
	}
}
