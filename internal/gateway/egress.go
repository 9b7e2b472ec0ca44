//go:build linux

package gateway

import (
	"net/http"

	"github.com/openenvvm/openenvvm/internal/pool/session"
)

func (g *Gateway) setEgress(w http.ResponseWriter, r *http.Request, s *session.Session) (any, error) {
	var request struct {
		Egress string `json:"egress"`
	}
	if _, err := g.decode(w, r, &request); err != nil {
		return nil, err
	}
	return nil, s.SetEgress(r.Context(), request.Egress)
}
