//go:build linux

package e2b

import (
	"cmp"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"path"
	"strings"

	"github.com/openenvvm/openenvvm/internal/gateway"
	"github.com/openenvvm/openenvvm/internal/guest/agent"
	"github.com/openenvvm/openenvvm/internal/pool/session"
)

const (
	maxParts = 10000
	// maxMetadata keeps the metadata within the one block that ext4 has for a file's extended attributes.
	maxMetadata    = 3 << 10
	metadataPrefix = "X-Metadata-"
)

// fileError turns the end of a sandbox into a 502, so that clients do not take it for a missing file.
func fileError(err error) error {
	if errors.Is(err, session.ErrEnded) || errors.As(err, new(*session.LostError)) {
		return refuse(http.StatusBadGateway, "%s%v", gone, err)
	}
	return err
}

func download(w http.ResponseWriter, r *http.Request) {
	c, name, begun := callerOf(r.Context()), r.URL.Query().Get("path"), false
	begin := func(content agent.Content) error {
		if content.Folder {
			return badRequest("%.200q is a folder; list it, or read its files", name)
		}
		// Flush now to use chunked encoding, so that a client can detect a truncated body.
		begun = true
		return http.NewResponseController(w).Flush()
	}
	// Set these first, since a guest may send data without describing it.
	w.Header().Set("Content-Type", "application/octet-stream")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	err := checkPath(name)
	if err == nil {
		task := agent.Task{File: &agent.File{Path: name}, User: c.user, FromHome: true}
		_, err = c.run(r.Context(), task, session.Awaited, agent.Streams{Reply: agent.Decoded(begin), Stdout: w})
	}
	if err != nil && begun {
		panic(http.ErrAbortHandler)
	} else if err != nil {
		writeError(w, fileError(err))
	}
}

type written struct {
	Name     string            `json:"name"`
	Type     string            `json:"type"`
	Path     string            `json:"path"`
	Metadata map[string]string `json:"metadata,omitempty"`
}

func upload(w http.ResponseWriter, r *http.Request) {
	c, files := callerOf(r.Context()), []written{}
	metadata, err := metadataOf(r.Header)
	if err == nil {
		err = eachUpload(r, func(name string, content io.Reader) error {
			if err := checkPath(name); err != nil {
				return err
			} else if len(files) == maxParts {
				return badRequest("the upload has more than %d files; send them in several", maxParts)
			}
			task := c.pathTask(agent.PathOp{Verb: agent.PathWrite, Path: name, Attributes: metadata})
			entry, err := agent.Only(collect[agent.Entry](r.Context(), c.sandbox, task, agent.Streams{Feed: agent.From(gateway.ClientBody{Reader: content})}))
			files = append(files, written{path.Base(name), "file", fmt.Sprintf("%.*s", maxPath, entry.Path), metadata})
			return err
		})
	}
	if err != nil {
		// Drain the body, or a client that is still sending would see a broken connection instead of the error.
		_, _ = io.CopyN(io.Discard, r.Body, gateway.MaxBody)
		writeError(w, fileError(err))
		return
	}
	gateway.WriteJSON(w, http.StatusOK, files)
}

func metadataOf(header http.Header) (map[string]string, error) {
	metadata, size := map[string]string{}, 0
	for name := range header {
		if key, isMetadata := strings.CutPrefix(name, metadataPrefix); isMetadata {
			metadata[strings.ToLower(key)] = header.Get(name)
			size += len(name) + len(header.Get(name))
		}
	}
	if size > maxMetadata {
		return nil, badRequest("the metadata is over the limit of %d KiB", maxMetadata>>10)
	}
	return metadata, nil
}

// eachUpload calls write for the body, or for each of its parts. The query's path
// overrides a part's, so that a signed URL can write only that path.
func eachUpload(r *http.Request, write func(name string, content io.Reader) error) (err error) {
	var body io.Reader = r.Body
	switch encoding := r.Header.Get("Content-Encoding"); encoding {
	case "", "identity":
	case "gzip":
		if body, err = gzip.NewReader(body); err != nil {
			return badRequest("the body is not gzip: %v", err)
		}
	default:
		return unsupported(fmt.Sprintf("the encoding %.20q; use gzip or none", encoding))
	}
	name := r.URL.Query().Get("path")
	kind, parameters, _ := mime.ParseMediaType(r.Header.Get("Content-Type"))
	if kind != "multipart/form-data" {
		return write(name, body)
	}
	for parts := multipart.NewReader(body, parameters["boundary"]); err == nil; {
		part, failure := parts.NextRawPart()
		if failure == io.EOF { // a wrapped EOF means a truncated body
			break
		} else if failure != nil {
			return badRequest("the body's parts cannot be read: %v", failure)
		} else if part.FormName() != "file" {
			return unsupported(fmt.Sprintf(`the part %.64q; name each "file"`, part.FormName()))
		}
		// Parse the header here, since Part.FileName drops the folders.
		_, disposition, _ := mime.ParseMediaType(part.Header.Get("Content-Disposition"))
		err = write(cmp.Or(name, disposition["filename"]), part)
	}
	return err
}
