//go:build linux

package gateway

import (
	"io"
	"net/http"
	"time"

	"github.com/openenvvm/openenvvm/internal/pool/session"
)

// leaseBeat is below the time after which load balancers commonly cut a silent connection.
const leaseBeat = 20 * time.Second

// lease ties a session to the request's connection, so that a client which is killed leaves no VM.
func (g *Gateway) lease(w http.ResponseWriter, r *http.Request, s *session.Session) (any, error) {
	// The server notices a closed connection only once the body has been read.
	if _, err := g.decode(w, r, &struct{}{}); err != nil {
		return nil, err
	}
	defer s.Lease()()
	w.Header().Set("Content-Type", "text/plain")
	beat := time.NewTicker(leaseBeat)
	defer beat.Stop()
	for {
		_, _ = io.WriteString(w, "\n") // a failure ends the request's context
		_ = http.NewResponseController(w).Flush()
		select {
		case <-beat.C:
		case <-r.Context().Done():
			return nil, errAnswered
		case <-s.Life().Done():
			return nil, errAnswered
		}
	}
}
