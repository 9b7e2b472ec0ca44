//go:build linux

package gateway

import (
	"cmp"
	"context"
	"encoding/json"
	"math"
	"net/http"
	"strconv"

	"github.com/openenvvm/openenvvm/internal/guest/agent"
	"github.com/openenvvm/openenvvm/internal/pool/session"
)

// beforeRead checks that a process exists, and calls BackUpTimeout for it until stop is called. It asks the guest for the time
// left, since the host does not know that for a process inherited through a fork or a checkpoint.
func beforeRead(r *http.Request, s *session.Session) (stop func(), err error) {
	process, err := agent.Only(ask(r, s, agent.Call{Verb: agent.VerbDescribe}))
	if process.TimeLeft > 0 {
		return s.BackUpTimeout(process.TimeLeft), nil
	}
	return func() {}, err
}

func (g *Gateway) waitForProcess(w http.ResponseWriter, r *http.Request, s *session.Session) (any, error) {
	request := struct {
		TimeoutS float64 `json:"timeout_s"`
	}{math.Inf(1)}
	if _, err := g.decode(w, r, &request); err != nil {
		return nil, err
	} else if request.TimeoutS < 0 {
		return nil, badRequest("timeout_s is %v; give 0 or more, or leave it out for no limit", request.TimeoutS)
	}
	stop, err := beforeRead(r, s)
	if err != nil {
		return nil, err
	}
	defer stop()
	call, output := agent.Call{Verb: agent.VerbRead, Wait: seconds(request.TimeoutS)}, agent.NewCapture()
	defer output.Free()
	ctx, cancel := context.WithTimeoutCause(r.Context(), call.Wait+callPatience, errNoAnswer)
	defer cancel()
	exit, err := callProcess(ctx, r, s, call, output.Streams())
	if err != nil {
		return nil, err
	}
	end := endingOf(exit)
	end.Running = &exit.Running
	return nil, g.writeResult(w, r, output, end)
}

// readOutput streams a process's output as lines of JSON, which openapi.json describes.
func (g *Gateway) readOutput(w http.ResponseWriter, r *http.Request, s *session.Session) (_ any, err error) {
	call := agent.Call{Verb: agent.VerbRead}
	if call.Follow, err = queryFlag(r, "follow"); err != nil {
		return nil, err
	}
	to := newTransfer(w, r, g.config.StallTimeout)
	stdout, stderr := &outputLines{to: to, Stream: "stdout"}, &outputLines{to: to, Stream: "stderr"}
	for i, lines := range []*outputLines{stdout, stderr} {
		text := r.URL.Query().Get(lines.Stream)
		if lines.Offset, err = strconv.ParseInt(cmp.Or(text, "0"), 10, 64); err != nil || lines.Offset < 0 {
			return nil, badRequest("%s is %.20q; write the offset of a byte, such as 0", lines.Stream, text)
		}
		call.Offsets[i] = lines.Offset
	}
	stop, err := beforeRead(r, s)
	if err != nil {
		return nil, err
	}
	defer stop()
	defer to.done()
	w.Header().Set("Content-Type", "application/x-ndjson")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	if r.Method == http.MethodHead {
		return nil, nil
	}
	_ = to.control.Flush() // a later write reports a departed client

	exit, err := callProcess(r.Context(), r, s, call, agent.Streams{Stdout: stdout, Stderr: stderr, Reply: agent.Decoded(func(gap agent.Gap) error {
		if gap.Stderr {
			stderr.Offset = gap.Offset
		} else {
			stdout.Offset = gap.Offset
		}
		return nil
	})})
	if err != nil {
		_ = json.NewEncoder(to).Encode(describeError(err))
	} else if !exit.Running {
		_ = json.NewEncoder(to).Encode(endingOf(exit))
	}
	return nil, errAnswered
}

// outputLines sends each write to one of the output streams as a line of JSON.
type outputLines struct {
	to     *transfer
	Stream string `json:"stream"`
	Offset int64  `json:"offset"`
	Data   []byte `json:"data"`
}

func (o *outputLines) Write(data []byte) (int, error) {
	o.Data = data
	err := json.NewEncoder(o.to).Encode(o)
	o.Offset, o.Data = o.Offset+int64(len(data)), nil
	return len(data), cmp.Or(err, o.to.control.Flush())
}
