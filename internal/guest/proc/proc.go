//go:build linux

// Package proc reads the kernel's /proc, where a file may vanish at any moment and then reads as empty.
package proc

import (
	"os"
	"strconv"
	"strings"
)

// Text is a file with a named value on each line.
type Text string

// Read returns a file's text.
func Read(path string) Text {
	text, _ := os.ReadFile(path)
	return Text(text)
}

// Status returns the status of a process or a thread.
func Status(id int) Text { return Read("/proc/" + strconv.Itoa(id) + "/status") }

// Field returns the rest of the first line that starts with prefix.
func (t Text) Field(prefix string) string {
	for line := range strings.Lines(string(t)) {
		if rest, ok := strings.CutPrefix(line, prefix); ok {
			return strings.TrimSpace(rest)
		}
	}
	return ""
}

// Number returns the number with which a field starts.
func (t Text) Number(prefix string) uint64 {
	digits, _, _ := strings.Cut(t.Field(prefix), " ")
	number, _ := strconv.ParseUint(digits, 10, 64)
	return number
}

// Numbered returns the names in a folder that are numbers: processes, threads or descriptors.
func Numbered(dir string) (numbers []int) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if number, err := strconv.Atoi(entry.Name()); err == nil {
			numbers = append(numbers, number)
		}
	}
	return numbers
}
