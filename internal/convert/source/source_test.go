package source

import "testing"

func TestParse(t *testing.T) {
	for text, want := range map[string]Source{
		"./no/such":                                  {Folder, "./no/such", "", ""},
		`C:\envs\mine`:                               {Folder, `C:\envs\mine`, "", ""},
		"docker:localhost:5000/env:1":                {Image, "localhost:5000/env:1", "", ""},
		"hf:org/space@refs/pr/1":                     {Space, "org/space", "refs/pr/1", ""},
		"https://huggingface.co/spaces/o/s/tree/dev": {Space, "o/s", "dev", ""},
		"git@example.com:o/r.git#v1:envs/a/":         {Git, "git@example.com:o/r.git", "v1", "envs/a"},
		"git+https://example.com/r#:a":               {Git, "https://example.com/r", "", "a"},
		"github.com/o/r/tree/main/envs/a":            {Git, "https://github.com/o/r", "main", "envs/a"},
	} {
		if got, err := Parse(text); got != want || err != nil {
			t.Errorf("%s gave %#v, %v", text, got, err)
		}
	}
	for _, text := range []string{"docker:", "docker:A B", "hf:../x", "https://example.com/r#--upload-pack=x", "https://example.com/r#:../x"} {
		if got, err := Parse(text); err == nil {
			t.Errorf("%s was taken for %#v", text, got)
		}
	}
}
