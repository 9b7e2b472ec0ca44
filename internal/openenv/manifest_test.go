package openenv

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func TestManifestsAreReadAsHints(t *testing.T) {
	for text, want := range map[string]Manifest{
		"name: a\nport: 8000\napp: m:app":                      {Name: "a", App: "m:app", Ports: []int{8000, 7860}},
		"\ufeffName: 'a'\r\nPORT: \"8000\"\r\nApp: m:app\r\n":  {Name: "a", App: "m:app", Ports: []int{8000, 7860}},
		"name: {x: 1}\napp: {port: 81}\nresources: {cpu: 1.5}": {Ports: []int{81, 7860}, VCPUs: 2},
		"name: a\nname: b\nport: 70000":                        {Name: "b", Ports: []int{7860}},
		"- a list":                                             {Ports: []int{7860}},
		"name: [unclosed":                                      {Ports: []int{7860}},
	} {
		dir := t.TempDir()
		for name, text := range map[string]string{"openenv.yaml": text, "readme.md": "---\r\napp_port: 7860\r\n---\r\nport: 1"} {
			if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644); err != nil {
				t.Fatal(err)
			}
		}
		got, err := ReadManifest(dir)
		if diff := cmp.Diff(want, got); diff != "" || (err != nil) != (text == "name: [unclosed") {
			t.Errorf("%q: %v\n%s", text, err, diff)
		}
	}
}
