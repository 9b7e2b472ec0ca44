//go:build linux

package gateway

import (
	"bytes"
	"cmp"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"

	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/openenvvm/openenvvm/internal/pool"
)

//go:embed openapi.json
var openAPI json.RawMessage

// maxAPIBody is far more than any request of the API needs.
const maxAPIBody = 64 << 10

// endpoint returns what to answer with, or nothing for an empty body.
type endpoint func(http.ResponseWriter, *http.Request) (any, error)

// errAnswered is returned by an endpoint that has had a peer answer.
var errAnswered = errors.New("a peer has answered")

func (g *Gateway) newAPI() *http.ServeMux {
	mux := http.NewServeMux()
	handle := func(pattern string, status int, answer endpoint) {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			if value, err := answer(w, r); errors.Is(err, errAnswered) {
				return
			} else if err != nil {
				writeError(w, err)
			} else if value == nil {
				w.WriteHeader(status)
			} else {
				writeJSON(w, status, value)
			}
		})
	}
	handle("GET /_vm/openapi.json", http.StatusOK, func(http.ResponseWriter, *http.Request) (any, error) { return openAPI, nil })
	handle("GET /_vm/status", http.StatusOK, func(http.ResponseWriter, *http.Request) (any, error) { return g.pool.Status(), nil })
	mux.Handle("GET /_vm/metrics", promhttp.HandlerFor(g.pool.Metrics(), promhttp.HandlerOpts{}))

	handle("GET /_vm/sessions", http.StatusOK, func(_ http.ResponseWriter, r *http.Request) (any, error) {
		return withPeers(g, r, "sessions", describeAll(r, g.pool.Sessions())), nil
	})
	handle("POST /_vm/sessions", http.StatusCreated, g.createSession)
	handle("GET /_vm/sessions/{id}", http.StatusOK, g.ofSession(func(_ http.ResponseWriter, r *http.Request, s *pool.Session) (any, error) {
		return describe(r, s), nil
	}))
	handle("DELETE /_vm/sessions/{id}", http.StatusNoContent, g.ofSession(func(_ http.ResponseWriter, _ *http.Request, s *pool.Session) (any, error) {
		s.Close()
		return nil, nil
	}))
	handle("POST /_vm/sessions/{id}/fork", http.StatusCreated, g.ofSession(g.fork))
	handle("POST /_vm/sessions/{id}/checkpoints", http.StatusCreated, g.ofSession(g.createCheckpoint))
	handle("GET /_vm/checkpoints", http.StatusOK, g.listCheckpoints)
	handle("DELETE /_vm/checkpoints/{id}", http.StatusNoContent, g.deleteCheckpoint)
	return mux
}

// ofSession looks up the session that the path names.
func (g *Gateway) ofSession(answer func(http.ResponseWriter, *http.Request, *pool.Session) (any, error)) endpoint {
	return func(w http.ResponseWriter, r *http.Request) (value any, err error) {
		id := r.PathValue("id")
		if originOf(r).offer && g.pool.Find(id) == nil {
			return nil, unknownSession(id)
		}
		err = errAnswered
		failure := g.withSession(w, r, id, nil, func(s *pool.Session) { value, err = answer(w, r, s) })
		return value, cmp.Or(failure, err)
	}
}

func (g *Gateway) createSession(w http.ResponseWriter, r *http.Request) (any, error) {
	request := struct {
		Checkpoint *string
		Reseed     bool
	}{Reseed: true}
	body, err := g.decode(w, r, &request)
	if err != nil {
		return nil, err
	}
	s := g.pool.NewSession(pool.ByURL)
	switch {
	case request.Checkpoint != nil:
		if err = g.passToHolder(w, r, *request.Checkpoint, body); err == nil {
			err = s.Resume(r.Context(), *request.Checkpoint, request.Reseed)
		}
	case g.placeOrPass(w, r, s, body):
		return nil, errAnswered
	default:
		err = s.Start(r.Context())
	}
	if err != nil {
		s.Close()
		return nil, err
	}
	return describe(r, s), nil
}

// decode reads a JSON body, which may be empty. A field that it does not know
// is an error, or a misspelt one would quietly do something else.
func (g *Gateway) decode(w http.ResponseWriter, r *http.Request, into any) ([]byte, error) {
	body, err := g.readBody(w, r, maxAPIBody)
	if err != nil || len(bytes.TrimSpace(body)) == 0 {
		return body, err
	}
	decoder := json.NewDecoder(bytes.NewReader(body))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(into); err != nil {
		return nil, badRequest("the body does not fit: %v; see /_vm/openapi.json", err)
	}
	return body, nil
}

func badRequest(format string, args ...any) error {
	return &apiError{http.StatusBadRequest, "bad_request", fmt.Sprintf(format, args...)}
}

type sessionView struct {
	pool.Description
	URL string `json:"url"`
}

// describe gives the session's URL as this client reaches the pool.
func describe(r *http.Request, s *pool.Session) sessionView {
	base := url.URL{Scheme: "http", Host: r.Host, Path: sessionPrefix + s.ID}
	if r.Header.Get("X-Forwarded-Proto") == "https" {
		base.Scheme = "https"
	}
	return sessionView{s.Describe(), base.String()}
}

func describeAll(r *http.Request, sessions []*pool.Session) []sessionView {
	views := []sessionView{}
	for _, s := range sessions {
		views = append(views, describe(r, s))
	}
	return views
}
