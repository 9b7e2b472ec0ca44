package harbor

import (
	"archive/tar"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/convert/task"
	"github.com/openenvvm/openenvvm/internal/openenv"
	"github.com/openenvvm/openenvvm/internal/text/terminal"
)

// Sandbox is a running environment. Its files are moved with its own tar, so that a VM and a container are treated alike.
type Sandbox interface {
	// Exec returns a command's exit status. An error is the sandbox's own.
	Exec(context.Context, Command) (int, error)
	SetNetwork(openenv.Network) error
	// Healthcheck returns the image's health check. It is nil if there is none, or if the sandbox's start has already waited for it.
	Healthcheck() *bundle.Healthcheck
	// StopMain ends the main service, and leaves the sidecars running.
	StopMain(context.Context) error
	Close()
}

// Command is run in the environment's working folder. Its user, if empty, is the image's.
type Command struct {
	Words, Env []string
	User       string
	// Service, if not empty, is the sidecar that runs it, in its own folder.
	Service        string
	Stdin          io.Reader
	Stdout, Stderr io.Writer
}

// ErrTimedOut is the error for a command that took longer than the task allows.
var ErrTimedOut = errors.New("it did not end in time")

const (
	keptLines = 12
	// choreTimeout bounds what a task gives no limit for, such as moving its files.
	choreTimeout = 10 * time.Minute
)

// shell has a trial's operations on one sandbox.
type shell struct {
	Sandbox
	environment task.Environment
}

// exitError is a command that ran and failed.
type exitError struct {
	status int
	output string
}

func (e *exitError) Error() string {
	return fmt.Sprintf("exit status %d%s", e.status, terminal.Quote("Its last output", e.output))
}

func isExit(err error) bool { return errors.As(err, new(*exitError)) }

func (s *shell) within(ctx context.Context, limit time.Duration, c Command) error {
	ctx, cancel := context.WithTimeoutCause(ctx, limit, fmt.Errorf("%w, which was %v", ErrTimedOut, limit))
	defer cancel()
	tail := terminal.NewTail(keptLines)
	c.Stderr = tail
	if c.Stdout == nil {
		c.Stdout = tail
	}
	if c.Stdin == nil {
		c.Stdin = strings.NewReader("")
	}
	switch status, err := s.Exec(ctx, c); {
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case err != nil:
		return err
	case status != 0:
		return &exitError{status, tail.String()}
	}
	return nil
}

func (s *shell) succeed(ctx context.Context, c Command) error { return s.within(ctx, choreTimeout, c) }

// asRoot runs a script of ours, which gets the task's paths only as arguments.
func (s *shell) asRoot(ctx context.Context, script string, stdin io.Reader, stdout io.Writer, args ...string) error {
	return s.succeed(ctx, Command{Words: slices.Concat([]string{"bash", "-c", script, "bash"}, args), User: "0", Stdin: stdin, Stdout: stdout})
}

func (s *shell) upload(ctx context.Context, files fs.FS, to string) error {
	packed, feed := io.Pipe()
	defer packed.Close()
	go func() {
		archive := tar.NewWriter(feed)
		feed.CloseWithError(errors.Join(archive.AddFS(files), archive.Close()))
	}()
	if err := s.asRoot(ctx, `mkdir -p "$1" && tar -xof - -C "$1"`, packed, nil, to); err != nil {
		return fmt.Errorf("copying files to %s: %w", to, err)
	}
	return nil
}

// awaitHealthy tries each second, for as long as the check's retries would take.
func (s *shell) awaitHealthy(ctx context.Context, check *bundle.Healthcheck, user string) error {
	if check == nil {
		return nil
	}
	lastTry := time.Now().Add(task.Seconds(check.StartPeriod + float64(check.Retries)*check.Interval))
	for {
		isLast := time.Now().After(lastTry)
		err := s.within(ctx, task.Seconds(check.Timeout), Command{Words: check.Command, User: user})
		if err == nil {
			return nil
		} else if isLast || !isExit(err) && !errors.Is(err, ErrTimedOut) {
			return fmt.Errorf("the health check did not pass: %w", err)
		}
		select {
		case <-time.After(time.Second):
		case <-ctx.Done():
		}
	}
}

// runPhase runs the agent's or the verifier's script, whose exit status does not count. It returns the end of its log.
func (s *shell) runPhase(ctx context.Context, phase task.Phase, script, log string, env []string) (output string, err error) {
	if err := s.asRoot(ctx, `chmod +x "$1"`, nil, nil, script); err != nil {
		return "", err
	}
	usual := s.environment.Manifest.Network
	if !reflect.DeepEqual(phase.Network, usual) {
		if err := s.SetNetwork(phase.Network); err != nil {
			return "", err
		}
		defer func() { err = errors.Join(err, s.SetNetwork(usual)) }()
	}
	err = s.within(ctx, phase.Timeout, Command{Words: []string{"bash", "-c", `("$0") >"$1" 2>&1`, script, log}, User: phase.User, Env: env})
	if isExit(err) {
		err = nil
	} else if err != nil {
		err = fmt.Errorf("%s: %w", path.Base(script), err)
	}
	tail := terminal.NewTail(keptLines)
	_ = s.asRoot(ctx, `tail -n 100 "$1"`, nil, tail, log) // the log only explains a result
	return strings.TrimPrefix(tail.String()+"\n", "\n"), err
}

// handOver collects a step's artifacts: first the main service's, and then the sidecars'. After the last step, the main
// service is stopped between the two, so that the agent cannot tamper with the sidecars' evidence.
func (s *shell) handOver(ctx context.Context, step task.Step, grader *shell, isLast bool) error {
	step.Artifacts = append([]task.Artifact{{Path: logsDir + "/artifacts"}}, step.Artifacts...)
	ofMain, ofSidecars := step.Split()
	if err := s.collect(ctx, ofMain, grader); err != nil {
		return err
	}
	if isLast && grader != s && len(ofSidecars.Collect)+len(ofSidecars.Artifacts) > 0 {
		if err := s.StopMain(ctx); err != nil {
			return err
		}
	}
	return s.collect(ctx, ofSidecars, grader)
}

// collect runs the commands that prepare artifacts, and copies those to the grader if that is another sandbox.
func (s *shell) collect(ctx context.Context, step task.Step, grader *shell) error {
	for _, collect := range step.Collect {
		err := s.within(ctx, collect.Timeout, Command{Words: []string{shellOf(collect.Service), "-c", collect.Command}, User: collect.User, Service: collect.Service})
		if err != nil && !isExit(err) && !errors.Is(err, ErrTimedOut) {
			return err
		}
	}
	if grader == s {
		return nil
	}
	for _, artifact := range step.Artifacts {
		if err := s.copyArtifact(ctx, artifact, grader); err != nil {
			return fmt.Errorf("copying the artifact %s: %w", artifact.Path, err)
		}
	}
	return nil
}

// shellOf returns bash for the main service, and sh for a sidecar, which may have no bash.
func shellOf(service string) string {
	if service == "" {
		return "bash"
	}
	return "sh"
}

// copyArtifact copies an artifact to the grader, and replaces a folder's content there.
// If the agent has no such path, the grader's stays as it is.
func (s *shell) copyArtifact(ctx context.Context, artifact task.Artifact, grader *shell) error {
	var args []string
	for _, pattern := range artifact.Exclude {
		args = append(args, "--exclude="+pattern)
	}
	name := "." + path.Join("/", artifact.Path)
	inService := func(script string, stdout io.Writer, args ...string) error {
		return s.succeed(ctx, Command{Words: slices.Concat([]string{shellOf(artifact.Service), "-c", script, "sh"}, args), User: "0", Service: artifact.Service, Stdout: stdout})
	}
	if err := inService(`cd / && [ -e "$1" ]`, nil, name); isExit(err) {
		return nil
	}
	// The files go straight to the grader, whose disk bounds them, so that a guest cannot fill the host's.
	packed, feed := io.Pipe()
	sent := make(chan error, 1)
	go func() {
		defer feed.Close()
		// Status 1 only says that a file changed meanwhile.
		sent <- inService(`tar -cf - -C / "$@" || [ $? = 1 ]`, feed, append(args, name)...)
	}()
	err := grader.asRoot(ctx, `cd / && { [ ! -d "$1" ] || find "$1" -mindepth 1 -delete; } && tar -xof -`, packed, nil, name)
	if err == nil {
		_, err = io.Copy(io.Discard, packed) // tar may leave an archive's padding unread
	}
	packed.CloseWithError(err)
	return cmp.Or(<-sent, err)
}
