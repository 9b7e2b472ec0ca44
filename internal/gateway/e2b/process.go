//go:build linux

package e2b

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"maps"
	"net/http"
	"strings"
	"syscall"
	"time"

	"connectrpc.com/connect"

	"github.com/openenvvm/openenvvm/internal/gateway"
	"github.com/openenvvm/openenvvm/internal/guest/agent"
	"github.com/openenvvm/openenvvm/internal/pool/session"
)

func (s *Server) addProcessRoutes() {
	const service = "/process.Process/"
	ping := processResponse{processEvent{KeepAlive: &empty{}}}
	handleStream(s.envd, service+"Start", ping, (*caller).start)
	handleStream(s.envd, service+"Connect", ping, (*caller).attach)
	handleUnary(s.envd, service+"List", (*caller).listProcesses)
	handleUnary(s.envd, service+"Update", (*caller).resize)
	handleUnary(s.envd, service+"SendInput", (*caller).sendInput)
	handleUnary(s.envd, service+"CloseStdin", (*caller).closeStdin)
	handleUnary(s.envd, service+"SendSignal", (*caller).signal)
	s.envd.Handle(service+"StreamInput", connect.NewClientStreamHandlerSimple(service+"StreamInput", func(ctx context.Context, stream *connect.ClientStream[inputEvent]) (*empty, error) {
		return &empty{}, rpcError(callerOf(ctx).streamInput(ctx, stream))
	}, rpcOptions()))
}

type processConfig struct {
	Cmd  string            `json:"cmd"`
	Args []string          `json:"args"`
	Envs map[string]string `json:"envs,omitempty"`
	Cwd  string            `json:"cwd,omitempty"`
}

type pty struct {
	Size struct {
		Cols uint16 `json:"cols"`
		Rows uint16 `json:"rows"`
	} `json:"size"`
}

func (p *pty) size() *agent.Size {
	if p == nil {
		return nil
	}
	return &agent.Size{Rows: p.Size.Rows, Columns: p.Size.Cols}
}

type processID struct {
	PID int `json:"pid"`
}

// selection is the part of a request that names a process.
type selection struct {
	Process processID `json:"process"`
}

func (s selection) task(call agent.Call) agent.Task {
	call.PID = s.Process.PID
	return agent.Task{Call: &call}
}

type startRequest struct {
	Process processConfig `json:"process"`
	PTY     *pty          `json:"pty"`
	Stdin   *bool         `json:"stdin"`
}

// start starts a process and streams its output. The process outlives the stream, but the guest kills it at the call's deadline.
func (c *caller) start(ctx context.Context, request *startRequest, send func(processResponse) error) error {
	config, defaults := request.Process, c.notes.Load().Defaults
	defaults.User, defaults.Dir = c.user, cmp.Or(config.Cwd, defaults.Dir)
	task, err := defaults.With(config.Envs).Task(gateway.FitCommand(append([]string{config.Cmd}, config.Args...))...)
	if err != nil {
		return err
	} else if strings.Contains(strings.Join(task.Command, "")+task.WorkingDir+task.User, "\x00") {
		return badRequest("a command, a folder or a user cannot hold a NUL; send such bytes as a file")
	}
	// E2B's clients wrap each command in a login shell.
	if args := config.Args; config.Cmd == "/bin/bash" && len(args) == 3 && args[0] == "-l" && args[1] == "-c" && args[2] != "" {
		task.RecordAs = &args[2]
	}
	task.Terminal, task.Call = request.PTY.size(), &agent.Call{Verb: agent.VerbStart, Follow: true, KeepInput: !isFalse(request.Stdin)}
	if deadline, has := ctx.Deadline(); has {
		task.Timeout = max(time.Until(deadline), 1)
		stop := c.session.BackUpTimeout(task.Timeout)
		defer func() {
			if ctx.Err() == nil {
				stop()
			}
		}()
	}
	out := &output{send: send}
	exit, err := c.follow(ctx, task, out, agent.Decoded(out.begin))
	if err == nil && exit.TimedOut {
		return context.DeadlineExceeded // the guest's time-out fired just before ours
	}
	return out.end(exit, err)
}

// attach streams a process's output from the beginning, since nothing says how much a departed
// client had read. After a pool's restart it resumes at the noted offsets.
func (c *caller) attach(ctx context.Context, request *selection, send func(processResponse) error) error {
	process, err := c.describe(ctx, *request)
	if err != nil {
		return err
	}
	out := &output{send: send, offsets: c.notes.Load().Delivered[process.PID]}
	if out.offsets != [2]int64{} {
		c.noteDelivered(process.PID, [2]int64{})
	}
	if err := out.begin(process); err != nil {
		return err
	}
	call := agent.Call{Verb: agent.VerbRead, ID: process.ID, Follow: true, Offsets: out.offsets}
	return out.end(c.follow(ctx, agent.Task{Call: &call}, out, agent.Decoded(out.skip)))
}

// follow streams a task's output. If the pool is restarting, it reports the process as still running. The
// stream then closes cleanly with no end event, which makes clients attach again.
func (c *caller) follow(ctx context.Context, task agent.Task, out *output, reply func([]byte) error) (agent.Exit, error) {
	exit, err := c.run(ctx, task, session.Interactive, agent.Streams{Stdout: out.stream(0), Stderr: out.stream(1), Reply: reply})
	if errors.Is(err, session.ErrInterrupted) && out.process != nil && !c.notes.Load().isPaused() {
		c.noteDelivered(out.process.PID, out.offsets)
		return agent.Exit{Running: true}, nil
	}
	return exit, err
}

func (c *caller) noteDelivered(pid int, offsets [2]int64) {
	_ = c.change(func(n *notes) { // without the note, the client gets some output twice
		delivered := map[int][2]int64{}
		maps.Copy(delivered, n.Delivered)
		if delivered[pid] = offsets; offsets == [2]int64{} {
			delete(delivered, pid)
		}
		n.Delivered = delivered
	})
}

func (c *caller) describe(ctx context.Context, s selection) (agent.Description, error) {
	return agent.Only(ask[agent.Description](ctx, c.sandbox, s.task(agent.Call{Verb: agent.VerbDescribe})))
}

// checkRunning returns a 404 for a process that has ended, as E2B does.
func (c *caller) checkRunning(ctx context.Context, s selection) error {
	process, err := c.describe(ctx, s)
	if err == nil && !process.Running {
		return refuse(http.StatusNotFound, "the process with pid %d has ended", s.Process.PID)
	}
	return err
}

type processInfo struct {
	processID
	Config processConfig `json:"config"`
}

func (c *caller) listProcesses(ctx context.Context, _ *empty) (map[string][]processInfo, error) {
	all, err := ask[agent.Description](ctx, c.sandbox, agent.Task{Call: &agent.Call{Verb: agent.VerbList}})
	running := []processInfo{}
	for _, process := range all {
		if process.Running && process.Service == "" && len(process.Command) > 0 {
			running = append(running, processInfo{processID{process.PID}, processConfig{Cmd: process.Command[0], Args: process.Command[1:]}})
		}
	}
	return map[string][]processInfo{"processes": running}, err
}

func (c *caller) feed(ctx context.Context, s selection, keepInput bool, feed func(context.Context, agent.Input) error) error {
	_, err := c.run(ctx, s.task(agent.Call{Verb: agent.VerbFeed, KeepInput: keepInput}), session.Interactive, agent.Streams{Feed: feed})
	if refused := (*agent.Refusal)(nil); errors.As(err, &refused) && refused.Closed {
		return cmp.Or(c.checkRunning(ctx, s), refuse(http.StatusConflict, "the process takes no input: that was closed, or it was started without stdin"))
	}
	return err
}

type processInput struct {
	Stdin []byte `json:"stdin"`
	PTY   []byte `json:"pty"`
}

func (p processInput) bytes() []byte { return append(p.Stdin, p.PTY...) }

type inputRequest struct {
	selection
	Input processInput `json:"input"`
}

func (c *caller) sendInput(ctx context.Context, request *inputRequest) (empty, error) {
	return empty{}, c.feed(ctx, request.selection, true, agent.From(bytes.NewReader(request.Input.bytes())))
}

type inputEvent struct {
	Start *selection `json:"start"`
	Data  *struct {
		Input processInput `json:"input"`
	} `json:"data"`
	KeepAlive *empty `json:"keepalive"`
}

// streamInput feeds a process from a client's stream. It runs one task for each message, so that the sandbox can be paused in between.
func (c *caller) streamInput(ctx context.Context, stream *connect.ClientStream[inputEvent]) (err error) {
	var target *selection
	for err == nil && stream.Receive() {
		switch event := stream.Msg(); {
		case event.Start != nil:
			target, err = event.Start, c.checkRunning(ctx, *event.Start)
		case event.Data != nil && target == nil:
			err = badRequest("the stream must first name a process")
		case event.Data != nil:
			_, err = c.sendInput(ctx, &inputRequest{*target, event.Data.Input})
		}
	}
	return cmp.Or(err, stream.Err())
}

func (c *caller) closeStdin(ctx context.Context, request *selection) (empty, error) {
	return empty{}, c.feed(ctx, *request, false, nil)
}

type updateRequest struct {
	selection
	PTY *pty `json:"pty"`
}

func (c *caller) resize(ctx context.Context, request *updateRequest) (empty, error) {
	return empty{}, c.feed(ctx, request.selection, true, func(_ context.Context, in agent.Input) error {
		if size := request.PTY.size(); size != nil {
			in.Resize(*size)
		}
		return nil
	})
}

type signalRequest struct {
	selection
	// Signal is a name, or else its number.
	Signal any `json:"signal"`
}

func (c *caller) signal(ctx context.Context, request *signalRequest) (empty, error) {
	call := agent.Call{Verb: agent.VerbSignal}
	switch request.Signal {
	case "SIGNAL_SIGTERM", float64(syscall.SIGTERM):
		call.Signal = int(syscall.SIGTERM)
	case "SIGNAL_SIGKILL", float64(syscall.SIGKILL):
		call.Signal = int(syscall.SIGKILL)
	default:
		return empty{}, badRequest("give the signal as SIGNAL_SIGTERM or SIGNAL_SIGKILL")
	}
	err := c.checkRunning(ctx, request.selection)
	if err == nil {
		_, err = ask[empty](ctx, c.sandbox, request.task(call))
	}
	return empty{}, err
}
