package terminal

import (
	"slices"
	"strings"
	"testing"
)

func TestLinesAreCleanAndBounded(t *testing.T) {
	var got []string
	lines := NewLines(func(line string) { got = append(got, line) })
	for _, piece := range []string{"\x1b[3", "1mred\x1b]0;title\x07\t\u009b\u202e\xff\r\n10%\r100%\n", strings.Repeat("x", maxLine), "last"} {
		_, _ = lines.Write([]byte(piece))
	}
	lines.Flush()
	if want := []string{"red\t\ufffd", "100%", strings.Repeat("x", maxLine), "last"}; !slices.Equal(got, want) {
		t.Errorf("got %.40q", got)
	}
}
