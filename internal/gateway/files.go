//go:build linux

package gateway

import (
	"errors"
	"fmt"
	"io"
	"mime"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"syscall"
	"time"
	"unicode/utf8"

	"github.com/openenvvm/openenvvm/internal/guest/agent"
	"github.com/openenvvm/openenvvm/internal/pool/session"
)

const (
	// folderType marks a body that is a tar of a folder. Any other body is one file's bytes.
	folderType = "application/x-tar"
	modeHeader = "Openenvvm-Mode"
	sizeHeader = "Openenvvm-Size"
	linkHeader = "Openenvvm-Link"
	// maxPath is Linux's limit.
	maxPath = 4095
)

func isPath(text string) bool {
	return text != "" && len(text) <= maxPath && !strings.Contains(text, "\x00") && utf8.ValidString(text)
}

func isFolderType(contentType string) bool {
	kind, _, _ := mime.ParseMediaType(contentType)
	return kind == folderType
}

func parseMode(text string) (*uint32, error) {
	mode, err := strconv.ParseUint(text, 8, 12)
	if err != nil {
		return nil, badRequest("mode is %.20q; write it in octal, such as 755", text)
	}
	return new(uint32(mode)), nil
}

func fileTask(r *http.Request) (task agent.Task, err error) {
	query := r.URL.Query()
	file := &agent.File{Path: query.Get("path"), Put: r.Method == http.MethodPut, Folder: isFolderType(r.Header.Get("Content-Type"))}
	if !isPath(file.Path) {
		return task, badRequest("give ?path=PATH, as UTF-8 of at most %d bytes with no NUL", maxPath)
	}
	for name, flag := range map[string]*bool{"replace": &file.Replace, "overwrite": &file.Overwrite, "keep_owners": &file.KeepOwners, "no_follow": &file.NoFollow} {
		if *flag, err = queryFlag(r, name); err != nil {
			return task, err
		}
	}
	if query.Has("mode") {
		file.Mode, err = parseMode(query.Get("mode"))
	}
	return agent.Task{File: file, User: query.Get("user"), Service: query.Get("service")}, err
}

func fileError(err error) error {
	var refusal *agent.Refusal
	switch {
	case !errors.As(err, &refusal):
	case refusal.Missing:
		return &apiError{http.StatusNotFound, "no_such_file", refusal.Failure}
	case strings.HasSuffix(refusal.Failure, syscall.EACCES.Error()), strings.HasSuffix(refusal.Failure, syscall.EPERM.Error()):
		return &apiError{http.StatusForbidden, "permission_denied", refusal.Failure}
	case strings.Contains(refusal.Failure, "no space left on device"):
		return &apiError{http.StatusInsufficientStorage, "no_space", refusal.Failure + "; raise the pool's --disk"}
	}
	return err
}

func describeContent(header http.Header, content agent.Content) {
	header.Set(modeHeader, fmt.Sprintf("%o", content.Mode&0o7777))
	switch {
	case content.Folder:
		header.Set("Content-Type", folderType)
	case len(content.Link) > 0:
		header.Set(linkHeader, url.PathEscape(string(content.Link)))
	case content.Size > 0:
		header.Set(sizeHeader, strconv.FormatInt(content.Size, 10))
	}
	if content.Modified != 0 {
		header.Set("Last-Modified", time.Unix(content.Modified, 0).UTC().Format(http.TimeFormat))
		header.Set("Cache-Control", "no-store") // otherwise a cache would infer a lifetime from Last-Modified
	}
}

func (g *Gateway) getFile(w http.ResponseWriter, r *http.Request, s *session.Session) (any, error) {
	task, err := fileTask(r)
	if err != nil {
		return nil, err
	}
	transfer, begun := newTransfer(w, r, g.config.StallTimeout), false
	defer transfer.done()
	begin := func(content agent.Content) error {
		describeContent(w.Header(), content)
		begun = true
		if r.Method == http.MethodHead {
			return errAnswered
		}
		// Flush now to use chunked encoding, so that a client can detect a truncated body.
		return transfer.control.Flush()
	}
	// Set these first, since a guest may send data without describing it.
	w.Header().Set("Content-Type", "application/octet-stream")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	_, err = s.RunTask(r.Context(), task, session.Awaited, agent.Streams{Reply: agent.Decoded(begin), Stdout: transfer})
	switch {
	case err == nil, errors.Is(err, errAnswered):
		return nil, errAnswered
	case begun:
		if r.Context().Err() == nil { // a client may leave once it has the headers
			g.config.Log.WithField("session", s.ID).Warnf("A download broke off: %v", err)
		}
		panic(http.ErrAbortHandler)
	}
	return nil, fileError(err)
}

func (g *Gateway) putFile(w http.ResponseWriter, r *http.Request, s *session.Session) (any, error) {
	task, err := fileTask(r)
	if err != nil {
		return nil, err
	}
	body := newTransfer(w, r, g.config.StallTimeout)
	_, err = s.RunTask(r.Context(), task, session.Awaited, agent.Streams{Feed: agent.From(ClientBody{body})})
	if errors.As(err, new(*agent.Refusal)) {
		// Drain the body, or a client that is still sending would see a broken connection instead of the error.
		_, _ = io.CopyN(io.Discard, body, MaxBody)
	}
	return nil, fileError(err)
}

// ClientBody turns a read error into a 400, since the client broke off its body.
type ClientBody struct{ io.Reader }

func (b ClientBody) Read(buffer []byte) (int, error) {
	length, err := b.Reader.Read(buffer)
	if err != nil && err != io.EOF { //nolint:errorlint // a wrapped EOF means a truncated form
		err = badRequest("the body broke off: %v", err)
	}
	return length, err
}
