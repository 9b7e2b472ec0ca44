//go:build linux

package gateway

import (
	"io"
	"net/http"
	"time"
)

// stream is a request's body and its response. It gives up on a client that
// stalls, but puts no limit on how long the server may take.
type stream struct {
	http.ResponseWriter
	body    io.ReadCloser
	control *http.ResponseController
	stall   time.Duration
}

func (g *Gateway) newStream(w http.ResponseWriter, r *http.Request) *stream {
	return &stream{ResponseWriter: w, body: r.Body, control: http.NewResponseController(w), stall: g.config.StallTimeout}
}

func (s *stream) Read(p []byte) (int, error) {
	_ = s.control.SetReadDeadline(time.Now().Add(s.stall))
	n, err := s.body.Read(p)
	if err == nil || err == io.EOF {
		_ = s.control.SetReadDeadline(time.Time{})
	}
	return n, err
}

func (s *stream) Close() error { return s.body.Close() }

func (s *stream) Write(p []byte) (int, error) {
	_ = s.control.SetWriteDeadline(time.Now().Add(s.stall))
	return s.ResponseWriter.Write(p)
}

// done leaves time for what is still buffered. The server clears it for the next request.
func (s *stream) done() { _ = s.control.SetWriteDeadline(time.Now().Add(s.stall)) }

// Unwrap lets a response controller flush and hijack.
func (s *stream) Unwrap() http.ResponseWriter { return s.ResponseWriter }

// readBody reads a body that the gateway must understand.
func (g *Gateway) readBody(w http.ResponseWriter, r *http.Request, limit int64) ([]byte, error) {
	if r.ContentLength > limit {
		return nil, tooLarge(limit)
	}
	return io.ReadAll(http.MaxBytesReader(w, g.newStream(w, r), limit))
}
