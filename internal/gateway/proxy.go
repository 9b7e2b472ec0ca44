//go:build linux

package gateway

import (
	"bytes"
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
	"github.com/openenvvm/openenvvm/internal/pool/session"
	"github.com/openenvvm/openenvvm/internal/vm"
)

// proxy passes a request to the VM of s, or to the shared VM if s is nil. If
// call is not nil, it holds the body.
func (g *Gateway) proxy(w http.ResponseWriter, r *http.Request, s *session.Session, call *toolCall) {
	route, fail := r.Method+" "+r.URL.Path, writeError
	if call != nil {
		fail = call.fail
	}
	var prefix string
	var err error
	if s != nil {
		prefix = sessionPrefix + s.ID
	} else {
		request := demandOf(r).Request
		if request.Package != "" {
			prefix = packagePrefix + request.Package
		}
		defer g.sharedUse.requests.begin()()
		if s, err = g.pool.Shared(r.Context(), request); err != nil {
			fail(w, err)
			return
		}
		g.noteSharedUse(route)
	}
	if s.Info().NoServer {
		fail(w, vm.ErrNoServer)
		return
	}
	purpose := purposeOf(r, call)
	visit, err := s.Visit(r.Context(), purpose)
	if err != nil {
		fail(w, err)
		return
	}
	defer visit.Close()

	r = r.WithContext(visit.Context)
	transfer := newTransfer(w, r, g.config.StallTimeout)
	defer transfer.done()
	if call == nil {
		r.Body = http.MaxBytesReader(w, transfer, MaxBody)
		_ = transfer.control.EnableFullDuplex()
	} else {
		body := call.body
		if call.Params.SessionID == s.ID && visit.ToolsID != "" {
			body = openenv.WithSessionID(body, visit.ToolsID)
		}
		r.Body, r.ContentLength, r.TransferEncoding = io.NopCloser(bytes.NewReader(body)), int64(len(body)), nil
	}
	began := time.Now()
	(&httputil.ReverseProxy{
		Transport: visit.Transport, Rewrite: keepAsSent, ErrorLog: silentLog,
		ModifyResponse: func(response *http.Response) error {
			if purpose == session.Read || purpose == session.Write {
				visit.Answered()
			} else {
				response.Body = &stepBody{response.Body, visit.Answered}
			}
			if response.StatusCode >= http.StatusInternalServerError {
				visit.Failed(fmt.Errorf("%.200s gave status %d", route, response.StatusCode))
			}
			if purpose == session.Step || purpose == session.ToolCall {
				g.pool.Metrics.Step.Observe(time.Since(began).Seconds())
			}
			keepBelow(prefix, r.Host, response.Header)
			return nil
		},
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) { fail(w, visit.Explain(err)) },
	}).ServeHTTP(transfer, r)
}

func purposeOf(r *http.Request, call *toolCall) session.Purpose {
	switch {
	case r.Method == http.MethodGet || r.Method == http.MethodHead:
		return session.Read
	case call != nil && call.Method == openenv.MethodCallTool:
		return session.ToolCall
	case r.Method == http.MethodPost && r.URL.Path == "/reset":
		return session.Reset
	case r.Method == http.MethodPost && r.URL.Path == "/step":
		return session.Step
	}
	return session.Write
}

// stepBody is the response to a step, which may begin with reports of progress. The step is over only at its end.
type stepBody struct {
	io.ReadCloser
	answered func()
}

func (b *stepBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if err != nil {
		b.answered()
	}
	return n, err
}

// Close waits for the end even if the client has left.
func (b *stepBody) Close() error {
	_, _ = io.Copy(io.Discard, b)
	return b.ReadCloser.Close()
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
		target.Path, target.RawPath = prefix+target.Path, (&url.URL{Path: prefix}).EscapedPath()+target.EscapedPath()
		header.Set("Location", target.String())
	}
}

// sharedUse is what clients have done on the shared VM.
type sharedUse struct {
	reset, stepped atomic.Bool
	warning        sync.Once
	requests       busy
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
