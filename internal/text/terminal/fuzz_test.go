package terminal

import (
	"regexp"
	"strings"
	"testing"
	"unicode"
)

var hostile = []string{"\x1b]52;c;aGk=\x07", "\x1bP$q\"p\x1b\\", "\x1b[6n\x1b[21t\x1b[c", "\u009b6n\x9b6n\x05", "\x1b\x1b[0m]0;x\x07", "\x1b[?1004h\x1b[?1000h", "\u202e\xc2"}

func FuzzCleanLeavesOnlyText(f *testing.F) {
	for _, text := range hostile {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if got := Clean(text); strings.ContainsFunc(got, func(r rune) bool { return unicode.IsControl(r) && r != '\n' && r != '\t' }) {
			t.Errorf("got %q", got)
		}
	})
}

func shown(pieces ...string) string {
	var out strings.Builder
	w := &Interactive{To: &out}
	for _, piece := range pieces {
		_, _ = w.Write([]byte(piece))
	}
	return out.String()
}

func FuzzInteractiveNeverCommands(f *testing.F) {
	for _, text := range hostile {
		f.Add(text, 3)
	}
	commands := regexp.MustCompile(`\x1b([\]PX^_cZ]|\[[0-?]*[ -/]*[cnpqtxy]|\[\?100\d|$)|[\x05\x{80}-\x{9f}]`)
	f.Fuzz(func(t *testing.T, text string, cut int) {
		cut = min(max(cut, 0), len(text))
		if got := shown(text[:cut], text[cut:]); commands.MatchString(got) || got != shown(text) {
			t.Errorf("got %q", got)
		}
	})
}

func TestInteractivePassesWhatEditorsDraw(t *testing.T) {
	const drawn = "\x1b[?1049h\x1b[2J\x1b[3;4H\x1b[1;38;5;9mgrün\x1b[0m\b\r\n"
	if got := shown(drawn, "\x1b]0;title\x07", "after"); got != drawn+"after" {
		t.Errorf("got %q", got)
	}
}
