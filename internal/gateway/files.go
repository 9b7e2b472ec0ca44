//go:build linux

package gateway

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"mime"
	"net"
	"net/http"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/openenvvm/openenvvm/internal/guest/agent"
	"github.com/openenvvm/openenvvm/internal/pool/session"
)

const (
	// folderType marks a body that is a folder's content. Any other is one file's bytes.
	folderType = "application/x-tar"
	modeHeader = "Openenvvm-Mode"
	// maxPath is Linux's limit.
	maxPath = 4095
)

func fileTask(r *http.Request) (task agent.Task, err error) {
	query := r.URL.Query()
	file := &agent.File{Path: query.Get("path"), Put: r.Method == http.MethodPut}
	if file.Path == "" || len(file.Path) > maxPath || strings.Contains(file.Path, "\x00") || !utf8.ValidString(file.Path) {
		return task, badRequest("give ?path=PATH, as UTF-8 of at most %d bytes with no NUL", maxPath)
	}
	kind, _, _ := mime.ParseMediaType(r.Header.Get("Content-Type"))
	file.Folder = kind == folderType
	if query.Has("replace") {
		if file.Replace, err = strconv.ParseBool(query.Get("replace")); err != nil {
			return task, badRequest("replace is %.20q; write true or false", query.Get("replace"))
		}
	}
	if query.Has("mode") {
		mode, err := strconv.ParseUint(query.Get("mode"), 8, 12)
		if err != nil {
			return task, badRequest("mode is %.20q; write it in octal, such as 755", query.Get("mode"))
		}
		file.Mode = new(uint32(mode))
	}
	return agent.Task{File: file, User: query.Get("user")}, nil
}

func fileError(exit agent.Exit) error {
	switch {
	case exit.Missing:
		return &apiError{http.StatusNotFound, "no_such_file", exit.Failure}
	case strings.Contains(exit.Failure, "no space left on device"):
		return &apiError{http.StatusInsufficientStorage, "no_space", exit.Failure + "; raise the pool's --disk"}
	case exit.Failure != "" || exit.Status != 0:
		return badRequest("%s", exit.Failure)
	}
	return nil
}

func (g *Gateway) getFile(w http.ResponseWriter, r *http.Request, s *session.Session) (any, error) {
	task, err := fileTask(r)
	if err != nil {
		return nil, err
	}
	transfer, begun := newTransfer(w, r, g.config.StallTimeout), false
	defer transfer.done()
	err = s.RunTask(r.Context(), task, session.Awaited, func(conn net.Conn) error {
		content, failed, err := agent.AwaitContent(conn)
		if err != nil {
			return err
		} else if failed != nil {
			return cmp.Or(fileError(*failed), errors.New("the guest's agent sent no file"))
		}
		header := w.Header()
		header.Set("Content-Type", "application/octet-stream")
		if content.Folder {
			header.Set("Content-Type", folderType)
		}
		header.Set("X-Content-Type-Options", "nosniff")
		header.Set(modeHeader, fmt.Sprintf("%o", content.Mode&0o7777))
		begun = true
		if r.Method == http.MethodHead {
			return nil
		}
		// The body is chunked from here, so that one which is cut short cannot pass for whole.
		if err := transfer.control.Flush(); err != nil {
			return err
		}
		exit, err := agent.Follow(conn, transfer, io.Discard)
		return cmp.Or(err, fileError(exit))
	})
	switch {
	case err == nil:
		return nil, errAnswered
	case begun:
		g.config.Log.WithField("session", s.ID).Warnf("A download broke off: %v", err)
		panic(http.ErrAbortHandler)
	}
	return nil, err
}

func (g *Gateway) putFile(w http.ResponseWriter, r *http.Request, s *session.Session) (any, error) {
	task, err := fileTask(r)
	if err != nil {
		return nil, err
	}
	body := newTransfer(w, r, g.config.StallTimeout)
	return nil, s.RunTask(r.Context(), task, session.Awaited, func(conn net.Conn) error {
		// The guest may refuse long before the body's end.
		ended := make(chan error, 1)
		go func() {
			exit, err := agent.Follow(conn, io.Discard, io.Discard)
			ended <- cmp.Or(err, fileError(exit))
		}()
		out, buffer := &agent.Sender{To: conn}, make([]byte, agent.MaxFrame)
		for len(ended) == 0 {
			n, readErr := body.Read(buffer)
			if _, err := out.Stream(agent.KindStdin).Write(buffer[:n]); err != nil {
				break
			} else if errors.Is(readErr, io.EOF) {
				_ = out.Send(agent.KindStdin, nil) // the reader sees whatever broke
				break
			} else if readErr != nil {
				return badRequest("the body broke off: %v", readErr)
			}
		}
		if err := <-ended; err != nil {
			// A client that is still sending would otherwise see a broken connection, and not why.
			_, _ = io.CopyN(io.Discard, body, MaxBody)
			return err
		}
		return nil
	})
}
