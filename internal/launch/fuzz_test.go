package launch

import (
	"slices"
	"strings"
	"testing"
)

func FuzzEnvFile(f *testing.F) {
	for _, text := range []string{"A=b\n# c\nexport D=\"e\nf\" # g\nH", "A='", `A="\`, "=\x00"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		_, _ = parseEnvFile(text)
		// Python's provider and bench quote any value in this way.
		got, err := parseEnvFile(`A="` + strings.NewReplacer(`\`, `\\`, `"`, `\"`).Replace(text) + "\"\n")
		if !strings.Contains(text, "\x00") && (err != nil || !slices.Equal(got, []string{"A=" + text})) {
			t.Errorf("got %q, %v", got, err)
		}
	})
}
