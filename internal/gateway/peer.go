//go:build linux

package gateway

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"net/netip"
	"strings"
	"syscall"
	"time"

	"github.com/openenvvm/openenvvm/internal/gateway/cluster"
	"github.com/openenvvm/openenvvm/internal/pool"
	"github.com/openenvvm/openenvvm/internal/pool/session"
)

const (
	// maxOffers bounds the peers that are asked for a slot.
	maxOffers = 16
	// linger is how long a Service may go on sending new clients to a pool that is draining.
	linger = 5 * time.Second
)

// errNoSlot declines a peer's offer.
var errNoSlot = &apiError{http.StatusMisdirectedRequest, "capacity", "this pool has no slot"}

// clusterRouter is the router of a pool that shares its URL with peers.
type clusterRouter struct {
	pool    *pool.Pool
	cluster *cluster.Cluster
	stall   time.Duration
	// passing counts the requests and the sockets that may go to a peer.
	passing busy
}

func (c *clusterRouter) open(r *http.Request, path, id string) (stream, error) {
	s := newClusterStream(c, r, path, id)
	if err := s.connect(); err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}

func (c *clusterRouter) find(w http.ResponseWriter, r *http.Request, id string, body []byte) (*session.Session, error) {
	if originOf(r).offer {
		return localRouter{c.pool}.find(w, r, id, body)
	}
	for ownerIsDown := false; ; ownerIsDown = true {
		s, peer, err := c.locate(r.Context(), id, ownerIsDown)
		if !peer.IsValid() {
			return s, err
		}
		if err = c.forward(w, r, peer, body, false); ownerIsDown || !c.isGone(peer, err) {
			return nil, err
		}
	}
}

func (c *clusterRouter) create(w http.ResponseWriter, r *http.Request, kind session.Kind, body []byte) (*session.Session, error) {
	s := c.pool.NewSession(kind)
	err := c.place(r, s, func(peer netip.AddrPort) bool { return errors.Is(c.forward(w, r, peer, body, true), errAnswered) })
	if err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func (c *clusterRouter) findCheckpoint(w http.ResponseWriter, r *http.Request, id string, body []byte) error {
	holder, named := cluster.Owner(id)
	if originOf(r).peer || !named || !c.cluster.Has(holder, false) {
		return nil
	}
	return c.forward(w, r, holder, body, false)
}

func (c *clusterRouter) gather(r *http.Request) (answers []json.RawMessage) {
	if originOf(r).peer {
		return nil
	}
	for _, answer := range c.askAll(r.Context(), r.Host, r.URL.Path) {
		answers = append(answers, answer)
	}
	return answers
}

func (c *clusterRouter) drain(ctx context.Context) {
	lingered := time.After(linger)
	c.pool.Drain(ctx)
	select {
	case <-lingered:
	case <-ctx.Done():
	}
	c.passing.wait(ctx)
}

// locate returns the session with an id, or else the peer that has it. If its pool
// has gone, this one takes it over with no VM, so that a reset can repair it.
// ownerIsDown says that the owner has just refused a connection.
func (c *clusterRouter) locate(ctx context.Context, id string, ownerIsDown bool) (*session.Session, netip.AddrPort, error) {
	var nobody netip.AddrPort
	if s := c.pool.Find(id); s != nil {
		return s, nobody, nil
	}
	owner, named := cluster.Owner(id)
	if !named || strings.HasSuffix(id, c.cluster.Suffix) {
		return nil, nobody, unknownSession(id)
	}
	if !ownerIsDown && c.cluster.Has(owner, false) {
		return nil, owner, nil
	}
	for peer := range c.askAll(ctx, "localhost", "/_vm/sessions/"+id) {
		return nil, peer, nil
	}
	s, err := c.pool.Adopt(ctx, id)
	return s, nobody, err
}

// isGone tells a pool that has ended from one that cannot be reached for now, which may still have its sessions.
func (c *clusterRouter) isGone(peer netip.AddrPort, err error) bool {
	return cluster.NeverConnected(err) && (errors.Is(err, syscall.ECONNREFUSED) || !c.cluster.Has(peer, true))
}

// place gives a new session a slot in this pool, or else offers it to the peers. It
// returns errAnswered if one of them took it, and nil if it is to start or queue here.
func (c *clusterRouter) place(r *http.Request, s *session.Session, offer func(netip.AddrPort) (taken bool)) error {
	switch from := originOf(r); {
	case c.pool.TryAdmit(s):
		return nil
	case from.offer:
		return errNoSlot
	case !from.peer && c.offerToPeers(offer):
		return errAnswered
	}
	return nil
}

func (c *clusterRouter) offerToPeers(offer func(netip.AddrPort) (taken bool)) (taken bool) {
	offers := 0
	for _, peer := range c.cluster.Peers() {
		if !peer.Ready || offers == maxOffers {
			continue
		}
		offers++
		if offer(peer.Address) {
			return true
		}
	}
	return false
}
