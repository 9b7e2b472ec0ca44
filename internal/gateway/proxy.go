//go:build linux

package gateway

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/openenvvm/openenvvm/internal/openenv"
	"github.com/openenvvm/openenvvm/internal/pool"
)

// proxy passes a request to the VM of s, or to the shared VM if s is nil. If
// call is not nil, it holds the body.
func (g *Gateway) proxy(w http.ResponseWriter, r *http.Request, s *pool.Session, call *toolCall) {
	route, prefix := r.Method+" "+r.URL.Path, ""
	if s == nil {
		s = g.pool.Shared()
		g.noteSharedUse(route)
	} else {
		prefix = sessionPrefix + s.ID
	}
	fail := writeError
	if call != nil {
		fail = call.fail
	}
	visit, err := s.Visit(r.Context(), route)
	if err != nil {
		fail(w, err)
		return
	}
	defer visit.Close()

	r = r.WithContext(visit.Context)
	stream := g.newStream(w, r)
	defer stream.done()
	if call == nil {
		r.Body = http.MaxBytesReader(w, stream, MaxBody)
		_ = stream.control.EnableFullDuplex()
	} else {
		body := call.body
		if call.Params.SessionID == s.ID && visit.ToolsID != "" {
			body = openenv.WithSessionID(body, visit.ToolsID)
		}
		r.Body, r.ContentLength, r.TransferEncoding = io.NopCloser(bytes.NewReader(body)), int64(len(body)), nil
	}
	began := time.Now()
	(&httputil.ReverseProxy{
		Transport: visit.Transport, Rewrite: keepAsSent, ErrorLog: g.server.ErrorLog,
		ModifyResponse: func(response *http.Response) error {
			visit.Answered()
			if response.StatusCode >= http.StatusInternalServerError {
				visit.Failed(fmt.Errorf("%.200s gave status %d", route, response.StatusCode))
			}
			if route == "POST /step" || call != nil && call.Method == "tools/call" {
				g.pool.ObserveStep(time.Since(began))
			}
			keepBelow(prefix, r.Host, response.Header)
			return nil
		},
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			if cause := context.Cause(visit.Context); cause != nil && !errors.Is(cause, context.Canceled) {
				err = &pool.LostError{Cause: cause}
			}
			fail(w, err)
		},
	}).ServeHTTP(stream, r)
}

// keepAsSent undoes what a reverse proxy tidies away.
func keepAsSent(r *httputil.ProxyRequest) {
	r.Out.URL.Scheme, r.Out.URL.Host, r.Out.URL.RawQuery = "http", "localhost", r.In.URL.RawQuery
	for _, name := range []string{"Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto"} {
		if values := r.In.Header[name]; values != nil {
			r.Out.Header[name] = values
		}
	}
}

// keepBelow keeps a redirect from leading a client out of its session, to the shared VM.
func keepBelow(prefix, host string, header http.Header) {
	target, err := url.Parse(header.Get("Location"))
	if prefix != "" && err == nil && (target.Host == "" || target.Host == host) && strings.HasPrefix(target.Path, "/") {
		target.Path, target.RawPath = prefix+target.Path, prefix+target.EscapedPath()
		header.Set("Location", target.String())
	}
}

// sharedUse is what clients have done on the shared VM.
type sharedUse struct {
	reset, stepped atomic.Bool
	warning        sync.Once
}

func (g *Gateway) noteSharedUse(route string) {
	use := &g.sharedUse
	switch route {
	case "POST /reset":
		use.reset.Store(true)
	case "POST /step":
		use.stepped.Store(true)
	}
	if use.reset.Load() && use.stepped.Load() {
		use.warning.Do(func() {
			g.config.Log.Warn("Clients reset and step over plain HTTP, so they all share one VM. For a VM each, use /ws, or a URL from POST /_vm/sessions")
		})
	}
}
