//go:build linux

package gateway

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"path"
	"slices"
	"strings"

	"github.com/openenvvm/openenvvm/internal/guest/agent"
	"github.com/openenvvm/openenvvm/internal/pool/grade"
	"github.com/openenvvm/openenvvm/internal/pool/session"
)

const (
	// statusUngraded is the exit code of a grader that the agent kept from running. Docker uses 125 for its own failures too.
	statusUngraded = 125
	// uploadsAhead is how much of a grade's uploads is read up front. The HTTP server
	// notices a departed client only after the body has been read.
	uploadsAhead = 1 << 20
	// maxName is Linux's limit on one name in a path.
	maxName = 255
)

// gradeRequest is a command, and the files and settings of its clean session.
type gradeRequest struct {
	execRequest
	Paths  []string `json:"paths"`
	Upload []struct {
		Path string  `json:"path"`
		Mode *string `json:"mode"`
	} `json:"upload"`
	Package string `json:"package"`
	Egress  string `json:"egress"`
}

// gradeEnding is a grader's result, or why it could not run.
type gradeEnding struct {
	ending
	Missing []string `json:"missing"`
	Failure *string  `json:"failure"`
}

// gradeOrder is a validated gradeRequest.
type gradeOrder struct {
	gradeRequest
	task    agent.Task
	input   []byte
	uploads []agent.File
	// parts has the content of the uploads. rest is the unread part of the body.
	parts *multipart.Reader
	rest  io.Reader
}

func (g *Gateway) grade(w http.ResponseWriter, r *http.Request, s *session.Session) (any, error) {
	defer s.Hold()()
	order, output := gradeOrder{rest: http.NoBody}, agent.NewCapture()
	defer output.Free()
	var end gradeEnding
	err := g.readGrade(w, r, &order)
	if err == nil {
		err = order.check(s.Info().Shell)
	}
	if err == nil {
		end, err = g.runGrader(r.Context(), s, &order, output)
	}
	// Drain the body, or a client that is still sending would see a broken connection instead of the answer.
	if err != nil {
		_, _ = io.CopyN(io.Discard, order.rest, MaxBody)
		return nil, fileError(err)
	}
	_, _ = io.Copy(io.Discard, order.rest)
	return nil, g.writeResult(w, r, output, end)
}

// readGrade reads a body of JSON, or else the first part of a form.
func (g *Gateway) readGrade(w http.ResponseWriter, r *http.Request, order *gradeOrder) error {
	kind, parameters, _ := mime.ParseMediaType(r.Header.Get("Content-Type"))
	if kind != "multipart/form-data" {
		return g.decodeCommand(w, r, &order.gradeRequest)
	}
	order.rest = newTransfer(w, r, g.config.StallTimeout)
	start, err := io.ReadAll(io.LimitReader(order.rest, uploadsAhead))
	if err != nil {
		return badRequest("the body broke off: %v", err)
	}
	order.parts = multipart.NewReader(io.MultiReader(bytes.NewReader(start), order.rest), parameters["boundary"])
	part, err := order.parts.NextRawPart()
	if err != nil || part.FormName() != "request" {
		return badRequest(`a form must start with the part "request"; see /_vm/openapi.json`)
	}
	text, err := io.ReadAll(http.MaxBytesReader(nil, part, MaxMessage))
	if errors.As(err, new(*http.MaxBytesError)) {
		return err
	} else if err != nil {
		return badRequest("the body broke off: %v", err)
	}
	return decodeStrictly(text, &order.gradeRequest)
}

// check validates the request before a VM is started.
func (o *gradeOrder) check(shell []string) (err error) {
	if o.task, err = o.commandRequest.task(shell); err != nil {
		return err
	} else if o.input, err = o.execRequest.input(); err != nil {
		return err
	} else if err := o.task.Check(agent.Protocol); err != nil {
		return err
	} else if o.Paths == nil || len(o.Paths) > agent.MaxPaths || len(strings.Join(o.Paths, " ")) > agent.MaxTask {
		return badRequest(`give "paths" as a list of at most %d, with %d MiB in all; name the folder that holds many`, agent.MaxPaths, agent.MaxTask>>20)
	} else if len(o.Upload) > 0 && o.parts == nil {
		return badRequest(`"upload" needs a body of multipart/form-data, with a part for each; see /_vm/openapi.json`)
	}
	for _, name := range o.Paths {
		top, _, _ := strings.Cut(strings.TrimPrefix(path.Clean(name), "/"), "/")
		if !isPath(name) || !path.IsAbs(name) || slices.ContainsFunc(strings.Split(name, "/"), func(part string) bool { return len(part) > maxName }) {
			return badRequest("%.100q is not an absolute path that Linux takes", name)
		} else if top == "proc" || top == "sys" {
			return badRequest("%.100q is the kernel's, and cannot be copied; have a command write what it says to a file", name)
		}
	}
	for _, upload := range o.Upload {
		file := agent.File{Path: upload.Path}
		if !isPath(file.Path) {
			return badRequest(`give each upload a "path" of at most %d bytes with no NUL`, maxPath)
		} else if upload.Mode != nil {
			if file.Mode, err = parseMode(*upload.Mode); err != nil {
				return err
			}
		}
		o.uploads = append(o.uploads, file)
	}
	return nil
}

func (g *Gateway) runGrader(ctx context.Context, s *session.Session, order *gradeOrder, output *agent.Capture) (end gradeEnding, err error) {
	grader, isClone, err := g.pool.StartGrader(ctx, callerIn(ctx), s, order.Package, order.Egress)
	if err != nil {
		return end, err
	}
	defer grader.Close()
	// Build the task again, since the grader's package may have another shell.
	if order.task, err = order.commandRequest.task(grader.Info().Shell); err != nil {
		return end, err
	}
	if isClone {
		err = grade.RenewMain(ctx, grader)
	}
	grading := &grade.Grading{Missing: []string{}}
	if user := order.task.User; err == nil {
		if order.task.Service != "" {
			user = "" // the user is the sidecar's, but the files are in the main service
		}
		grading, err = grade.Begin(ctx, s, grader, order.Paths, user)
	}
	var exit agent.Exit
	if err == nil {
		err = grading.Copy(ctx, order.task.Timeout)
	}
	if err == nil {
		err = order.upload(ctx, grading)
	}
	if err == nil {
		streams := output.Streams()
		streams.Feed = agent.From(bytes.NewReader(order.input))
		exit, err = grading.Run(ctx, order.task, streams)
	}
	if failure := new(grade.Failure); errors.As(err, &failure) {
		exit, end.Failure, err = agent.Exit{Status: statusUngraded, TimedOut: failure.TimedOut}, &failure.Reason, nil
		_, _ = fmt.Fprintln(output.Stderr, "openenvvm:", failure.Reason)
	}
	end.ending, end.Missing = endingOf(exit), grading.Missing
	return end, err
}

func (o *gradeOrder) upload(ctx context.Context, grading *grade.Grading) error {
	if o.parts == nil {
		return nil
	}
	for _, file := range o.uploads {
		part, err := o.parts.NextRawPart()
		if err != nil {
			return badRequest("the form has no part for the upload %.100q: %v", file.Path, err)
		}
		file.Folder = isFolderType(part.Header.Get("Content-Type"))
		if err := grading.Upload(ctx, file, ClientBody{part}); err != nil {
			return err
		}
	}
	if _, err := o.parts.NextRawPart(); err != io.EOF { // a wrapped EOF means a truncated form
		return badRequest(`the form must end after one part for each "upload"`)
	}
	return nil
}
