package main

import (
	"fmt"
	"io"
	"maps"
	"slices"

	"github.com/sirupsen/logrus"

	"github.com/openenvvm/openenvvm/internal/terminal"
)

func newLogger(to io.Writer) *logrus.Logger {
	// Libraries write to the global logger; what matters of that comes back as errors.
	logrus.SetOutput(io.Discard)
	log := logrus.New()
	log.SetOutput(to)
	log.SetFormatter(plainFormatter{})
	return log
}

// plainFormatter writes sentences for people, with nothing in them that a
// terminal would obey.
type plainFormatter struct{}

func (plainFormatter) Format(entry *logrus.Entry) ([]byte, error) {
	text := entry.Message
	if entry.Level <= logrus.WarnLevel {
		text = entry.Level.String() + ": " + text
	}
	for _, key := range slices.Sorted(maps.Keys(entry.Data)) {
		text = fmt.Sprintf("[%s=%v] %s", key, entry.Data[key], text)
	}
	return []byte(terminal.Clean(text) + "\n"), nil
}
