//go:build linux

package gateway

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"time"

	"github.com/moby/sys/signal"

	"github.com/openenvvm/openenvvm/internal/guest/agent"
	"github.com/openenvvm/openenvvm/internal/pool/session"
)

const (
	// callPatience is the time limit for a call that should not block.
	callPatience = 2 * time.Minute
	// maxDescriptions limits the size of a guest's process list.
	maxDescriptions = 32 << 20
	maxSignal       = 64
)

var errNoAnswer = fmt.Errorf("the guest has not answered for %v; delete the session if it has hung", callPatience)

// callProcess makes a call about the process that the path names.
func callProcess(ctx context.Context, r *http.Request, s *session.Session, call agent.Call, streams agent.Streams) (agent.Exit, error) {
	call.ID = fmt.Sprintf("%.64s", r.PathValue("process"))
	exit, err := s.RunTask(ctx, agent.Task{Call: &call}, session.Interactive, streams)
	var refusal *agent.Refusal
	switch {
	case !errors.As(err, &refusal):
	case refusal.Missing:
		err = &apiError{http.StatusNotFound, "no_such_process", refusal.Failure + "; it was deleted, or ended long ago"}
	case refusal.Closed:
		err = &apiError{http.StatusConflict, "input_closed", refusal.Failure + `: it has ended, its input was closed, or it was started without "stdin": true`}
	}
	return exit, err
}

// ask is like callProcess, for a call that a healthy guest answers at once.
func ask(r *http.Request, s *session.Session, call agent.Call) (processes descriptions, err error) {
	ctx, cancel := context.WithTimeoutCause(r.Context(), callPatience, errNoAnswer)
	defer cancel()
	_, err = callProcess(ctx, r, s, call, processes.streams())
	return processes, err
}

// descriptions collects a guest's reports about its processes.
type descriptions []agent.Description

func (d *descriptions) streams() agent.Streams {
	room := maxDescriptions
	add := agent.Decoded(func(next agent.Description) error { *d = append(*d, next); return nil })
	return agent.Streams{Reply: func(payload []byte) error {
		const leastCost = 256 // the memory that even an empty description takes
		if room -= max(len(payload), leastCost); room < 0 {
			return errors.New("the guest's list of processes is too long")
		}
		return add(payload)
	}}
}

func (g *Gateway) startProcess(w http.ResponseWriter, r *http.Request, s *session.Session) (any, error) {
	var request struct {
		commandRequest
		repeatable
		Stdin    bool        `json:"stdin"`
		Terminal *agent.Size `json:"terminal"`
	}
	if err := g.decodeCommand(w, r, &request); err != nil {
		return nil, err
	}
	task, err := request.task(s.Info().Shell)
	if err == nil {
		err = request.name(r, &task)
	}
	if err != nil {
		return nil, err
	}
	task.Terminal, task.Call = request.Terminal, &agent.Call{Verb: agent.VerbStart, KeepInput: request.Stdin}
	if task.Timeout > 0 {
		s.BackUpTimeout(task.Timeout)
	}
	var started descriptions
	_, err = s.RunTask(r.Context(), task, session.Awaited, started.streams())
	process, err := agent.Only(started, err)
	return process.ProcessState, err
}

func listProcesses(_ http.ResponseWriter, r *http.Request, s *session.Session) (any, error) {
	processes, err := ask(r, s, agent.Call{Verb: agent.VerbList})
	states := []agent.ProcessState{}
	for _, process := range processes {
		states = append(states, process.ProcessState)
	}
	return map[string]any{"processes": states}, err
}

func getProcess(_ http.ResponseWriter, r *http.Request, s *session.Session) (any, error) {
	process, err := agent.Only(ask(r, s, agent.Call{Verb: agent.VerbDescribe}))
	return process.ProcessState, err
}

func deleteProcess(_ http.ResponseWriter, r *http.Request, s *session.Session) (any, error) {
	_, err := ask(r, s, agent.Call{Verb: agent.VerbRemove})
	return nil, err
}

func (g *Gateway) feedProcess(w http.ResponseWriter, r *http.Request, s *session.Session) (any, error) {
	closing, err := queryFlag(r, "close")
	if err != nil {
		return nil, err
	}
	// Read the whole body first, since only then does the server notice a departed client.
	input, err := g.readInput(w, r)
	if err != nil {
		return nil, err
	}
	_, err = callProcess(r.Context(), r, s, agent.Call{Verb: agent.VerbFeed, KeepInput: !closing}, agent.Streams{Feed: agent.From(bytes.NewReader(input))})
	return nil, err
}

func queryFlag(r *http.Request, name string) (bool, error) {
	query := r.URL.Query()
	set, err := strconv.ParseBool(query.Get(name))
	if err != nil && query.Has(name) {
		return false, badRequest("%s is %.20q; write true or false", name, query.Get(name))
	}
	return set, nil
}

func (g *Gateway) signalProcess(w http.ResponseWriter, r *http.Request, s *session.Session) (any, error) {
	var request struct{ Signal any }
	if _, err := g.decode(w, r, &request); err != nil {
		return nil, err
	}
	number, err := signal.ParseSignal(fmt.Sprint(request.Signal))
	if err != nil || number < 1 || number > maxSignal {
		return nil, badRequest(`give "signal" as a name such as "TERM", or as a number from 1 to %d`, maxSignal)
	}
	_, err = ask(r, s, agent.Call{Verb: agent.VerbSignal, Signal: int(number)})
	return nil, err
}
