//go:build linux

package gateway

import (
	"net/http"

	"github.com/openenvvm/openenvvm/internal/openenv"
	"github.com/openenvvm/openenvvm/internal/pool"
)

func (g *Gateway) fork(w http.ResponseWriter, r *http.Request, s *pool.Session) (any, error) {
	request := struct {
		Count  int
		Reseed bool
	}{Count: 1, Reseed: true}
	if err := g.decode(w, r, &request); err != nil {
		return nil, err
	}
	if request.Count < 1 {
		return nil, badRequest("count is %d; give 1 or more", request.Count)
	}
	children, err := s.Fork(r.Context(), request.Count, request.Reseed)
	return describeAll(r, children), err
}

func (g *Gateway) createCheckpoint(w http.ResponseWriter, r *http.Request, s *pool.Session) (any, error) {
	if err := g.decode(w, r, &struct{}{}); err != nil {
		return nil, err
	}
	return s.Checkpoint(r.Context())
}

func (g *Gateway) listCheckpoints(http.ResponseWriter, *http.Request) (any, error) {
	return openenv.Object{"checkpoints": g.pool.Checkpoints.List()}, nil
}

func (g *Gateway) deleteCheckpoint(_ http.ResponseWriter, r *http.Request) (any, error) {
	return nil, g.pool.Checkpoints.Delete(r.PathValue("id"))
}
