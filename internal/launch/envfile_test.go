package launch

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/network"
)

func variablesOf(t *testing.T, text string) ([]string, error) {
	path := filepath.Join(t.TempDir(), "env")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return Variables([]string{path}, nil)
}

func TestEnvFilesAsPeopleSaveThem(t *testing.T) {
	t.Setenv("INHERITED", "yes")
	const clean = "A=x $y #z\nB=\nINHERITED\nUNSET_HERE\n"
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	for _, text := range []string{
		clean, utf16, "\ufeff" + strings.ReplaceAll(clean, "\n", "\r\n"), strings.ReplaceAll(clean, "\n", "\r"),
		"# note\n\n  export A = \"x \\$y #z\" # note\nB=''\nexport INHERITED",
	} {
		if got, err := variablesOf(t, text); !slices.Equal(got, []string{"A=x $y #z", "B=", "INHERITED=yes"}) {
			t.Errorf("%q gave %q, %v", text, got, err)
		}
	}
}

func TestBadEnvFilesNameTheLineAndHideTheValue(t *testing.T) {
	for _, line := range []string{`B="s3cret`, `B="a"s3cret`, "two words=s3cret", "=s3cret"} {
		_, err := variablesOf(t, "A='two\nlines'\n"+line)
		if err == nil || !strings.Contains(err.Error(), "line 3") || strings.Contains(err.Error(), "s3cret") {
			t.Errorf("%s gave %v", line, err)
		}
	}
}

func TestThePackagesEgressYieldsToTheUsersAndStaysPublic(t *testing.T) {
	meta := bundle.Metadata{Egress: "10.0.0.1"}
	if policy, err := (Options{}).Policy(meta); !policy.Listed || policy.Private || len(policy.Ranges) != 1 || err != nil {
		t.Errorf("the package's gave %+v, %v", policy, err)
	}
	if policy, _ := (Options{Egress: &network.Policy{}}).Policy(meta); policy.Listed {
		t.Errorf("the user's gave %+v", policy)
	}
}
