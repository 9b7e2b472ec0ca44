package docker

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	control "github.com/moby/buildkit/api/services/control"

	"github.com/openenvvm/openenvvm/internal/text/terminal"
)

// stepLines is how much of a failed step's output is shown.
const stepLines = 40

// BuildError is a build that the engine gave up on.
type BuildError struct {
	// Message is the engine's reason.
	Message string
	// Step and Output are those of the step that failed, if one did.
	Step, Output string
}

func (e *BuildError) Error() string {
	if e.Step == "" {
		return e.Message
	}
	return e.Step + ": " + e.Message + terminal.Quote("The step's last output", e.Output)
}

// step is one vertex of BuildKit's graph.
type step struct {
	started bool
	tail    *terminal.Tail
	lines   *terminal.Lines
}

// trace follows BuildKit's status messages.
type trace struct {
	progress Progress
	steps    map[string]*step
	failed   *control.Vertex
}

// followBuild reads the engine's answer to the end, and returns the image's id.
func followBuild(body io.Reader, progress Progress) (id string, err error) {
	t := &trace{progress: progress, steps: map[string]*step{}}
	for decoder := json.NewDecoder(body); ; {
		var message struct {
			ID    string          `json:"id"`
			Aux   json.RawMessage `json:"aux"`
			Error string          `json:"error"`
		}
		switch err := decoder.Decode(&message); {
		case errors.Is(err, io.EOF) && id != "":
			return id, nil
		case err != nil:
			return "", fmt.Errorf("the Docker engine broke off the build: %w", err)
		case message.Error != "":
			return "", t.failure(message.Error)
		case message.ID == "moby.buildkit.trace":
			t.update(message.Aux)
		case message.ID == "moby.image.id":
			var image struct{ ID string }
			if err := json.Unmarshal(message.Aux, &image); err != nil {
				return "", err
			}
			id = image.ID
		}
	}
}

func (t *trace) update(aux json.RawMessage) {
	var encoded []byte
	var status control.StatusResponse
	if json.Unmarshal(aux, &encoded) != nil || status.UnmarshalVT(encoded) != nil {
		return // progress is not worth failing a build for
	}
	for _, vertex := range status.Vertexes {
		s := t.step(vertex.Digest)
		if vertex.Started != nil && !s.started && !vertex.Cached && !strings.HasPrefix(vertex.Name, "[internal]") {
			s.started = true
			t.progress.Detail(stepName(vertex))
		}
		if vertex.Error != "" && t.failed == nil && !strings.HasSuffix(vertex.Error, "context canceled") {
			t.failed = vertex
		}
	}
	for _, log := range status.Logs {
		s := t.step(log.Vertex)
		_, _ = io.MultiWriter(s.tail, s.lines).Write(log.Msg)
	}
}

func (t *trace) step(digest string) *step {
	if t.steps[digest] == nil {
		t.steps[digest] = &step{tail: terminal.NewTail(stepLines), lines: terminal.NewLines(t.progress.Output)}
	}
	return t.steps[digest]
}

func (t *trace) failure(message string) error {
	if t.failed == nil {
		return &BuildError{Message: message}
	}
	// The engine's reason repeats the whole command before the exit code.
	message = t.failed.Error
	if at := strings.LastIndex(message, "exit code: "); at >= 0 {
		message = message[at:]
	}
	return &BuildError{Message: message, Step: stepName(t.failed), Output: t.step(t.failed.Digest).tail.String()}
}

// stepName shortens a step, which may be a whole script, to part of a line.
func stepName(vertex *control.Vertex) string {
	const limit = 100
	words := slices.DeleteFunc(strings.Fields(terminal.Clean(vertex.Name)), func(word string) bool { return strings.HasPrefix(word, "--mount=") })
	name := []rune(strings.Join(words, " "))
	if len(name) > limit {
		return string(name[:limit]) + "..."
	}
	return string(name)
}
