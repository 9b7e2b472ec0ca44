//go:build linux

package gateway

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/openenvvm/openenvvm/internal/gateway/cluster"
	"github.com/openenvvm/openenvvm/internal/pool"
)

// offerHeader, from a peer, asks only for what the pool has now: a free place, or a session of its own.
const offerHeader = "Openenvvm-Offer"

const (
	// maxOffers bounds the peers that are asked for a place, and askTimeout a question to one.
	maxOffers  = 16
	askTimeout = 5 * time.Second
)

// errNoPlace declines a peer's offer.
var errNoPlace = &apiError{http.StatusMisdirectedRequest, "capacity", "this pool has no place"}

// origin is what a request's peer headers said. They are taken off, so that no guest sees them.
type origin struct{ peer, offer bool }

type originKey struct{}

func originOf(r *http.Request) origin {
	from, _ := r.Context().Value(originKey{}).(origin)
	return from
}

func (g *Gateway) identify(r *http.Request) *http.Request {
	c, proof, offer := g.config.Cluster, r.Header.Get(cluster.ProofHeader), r.Header.Get(offerHeader)
	r.Header.Del(cluster.ProofHeader)
	r.Header.Del(offerHeader)
	if c == nil || !c.IsProof(proof) {
		return r
	}
	return r.WithContext(context.WithValue(r.Context(), originKey{}, origin{peer: true, offer: offer != ""}))
}

// locate returns the session with an id, or else the peer that has it. If its pool
// has gone, this one takes it over with no VM, so that a reset can mend it.
// ownerIsDown says that the owner has just refused a connection.
func (g *Gateway) locate(ctx context.Context, id string, ownerIsDown bool) (*pool.Session, netip.AddrPort, error) {
	c, nobody := g.config.Cluster, netip.AddrPort{}
	if s := g.pool.Find(id); s != nil {
		return s, nobody, nil
	}
	owner, named := cluster.Owner(id)
	if c == nil || !named || strings.HasSuffix(id, c.Suffix) {
		return nil, nobody, unknownSession(id)
	}
	if !ownerIsDown && c.Has(owner, false) {
		return nil, owner, nil
	}
	for peer := range g.askAll(ctx, "localhost", "/_vm/sessions/"+id) {
		return nil, peer, nil
	}
	s, err := g.pool.Adopt(ctx, id)
	return s, nobody, err
}

// withSession calls serve if this pool has the session, and otherwise passes the
// request to the one that does. body is the request's, if that has been read.
func (g *Gateway) withSession(w http.ResponseWriter, r *http.Request, id string, body []byte, serve func(*pool.Session)) error {
	s, peer, err := g.locate(r.Context(), id, false)
	if peer.IsValid() {
		if err = g.forward(w, r, peer, body, false); !g.isGone(peer, err) {
			return err
		}
		if s, peer, err = g.locate(r.Context(), id, true); peer.IsValid() {
			return g.forward(w, r, peer, body, false)
		}
	}
	if err == nil {
		serve(s)
	}
	return err
}

// isGone tells a pool that has ended from one that cannot be reached for now, which may still have its sessions.
func (g *Gateway) isGone(peer netip.AddrPort, err error) bool {
	return cluster.NeverConnected(err) && (errors.Is(err, syscall.ECONNREFUSED) || !g.config.Cluster.Has(peer, true))
}

// forward passes a request to a peer. If it returns an error, it has not answered.
func (g *Gateway) forward(w http.ResponseWriter, r *http.Request, peer netip.AddrPort, body []byte, offer bool) (failure error) {
	defer g.passing()()
	stream := g.newStream(w, r)
	defer stream.done()
	r = r.Clone(r.Context())
	if body != nil {
		r.Body, r.ContentLength, r.TransferEncoding = io.NopCloser(bytes.NewReader(body)), int64(len(body)), nil
	} else {
		r.Body = io.NopCloser(http.MaxBytesReader(w, stream, MaxBody)) // it may yet go elsewhere
		_ = stream.control.EnableFullDuplex()
	}
	if offer {
		r.Header.Set(offerHeader, "1")
	}
	(&httputil.ReverseProxy{
		Transport: g.config.Cluster.To(peer), Rewrite: keepAsSent, ErrorLog: g.server.ErrorLog,
		ModifyResponse: func(response *http.Response) error {
			if offer && response.StatusCode == errNoPlace.status {
				return errNoPlace
			}
			return nil
		},
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, err error) { failure = lostPeer(err) },
	}).ServeHTTP(stream, r)
	return failure
}

func lostPeer(err error) error {
	return &pool.LostError{Cause: fmt.Errorf("the pool that has the session does not answer: %w", err)}
}

// place gives a new session a place in this pool, or else has offer try those of
// the peers. It reports whether one of them took it; if none did, it will queue here.
func (g *Gateway) place(r *http.Request, s *pool.Session, offer func(peer netip.AddrPort) error) (elsewhere bool, err error) {
	switch from := originOf(r); {
	case g.config.Cluster == nil || s.TakePlace():
		return false, nil
	case from.offer:
		return false, errNoPlace
	case from.peer:
		return false, nil
	}
	return g.offerToPeers(offer), nil
}

// placeOrPass is place for a request over HTTP. If it reports true, it has answered and closed the session.
func (g *Gateway) placeOrPass(w http.ResponseWriter, r *http.Request, s *pool.Session, body []byte) (answered bool) {
	elsewhere, err := g.place(r, s, func(peer netip.AddrPort) error { return g.forward(w, r, peer, body, true) })
	if err != nil {
		writeError(w, err)
	}
	if answered = elsewhere || err != nil; answered {
		s.Close()
	}
	return answered
}

func (g *Gateway) offerToPeers(offer func(peer netip.AddrPort) error) (taken bool) {
	offers := 0
	for _, peer := range g.config.Cluster.Peers() {
		if peer.Ready && offers < maxOffers {
			if offers++; offer(peer.Address) == nil {
				return true
			}
		}
	}
	return false
}

// askAll sends a GET to every peer, and returns the answers of those that have the thing.
func (g *Gateway) askAll(ctx context.Context, host, path string) map[netip.AddrPort]json.RawMessage {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	answers := map[netip.AddrPort]json.RawMessage{}
	var mu sync.Mutex
	var asking sync.WaitGroup
	for _, peer := range g.config.Cluster.Peers() {
		asking.Go(func() {
			request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://peer"+path, nil)
			if err != nil {
				return
			}
			request.Host = host
			request.Header.Set(offerHeader, "1")
			response, err := g.config.Cluster.To(peer.Address).RoundTrip(request)
			if err != nil {
				return
			}
			defer response.Body.Close()
			if answer, err := io.ReadAll(response.Body); err == nil && response.StatusCode == http.StatusOK {
				mu.Lock()
				defer mu.Unlock()
				answers[peer.Address] = answer
			}
		})
	}
	asking.Wait()
	return answers
}

// withPeers adds to a list under key what the peers have on the same route.
func withPeers[T any](g *Gateway, r *http.Request, key string, own []T) map[string][]T {
	if g.config.Cluster != nil && !originOf(r).peer {
		for _, answer := range g.askAll(r.Context(), r.Host, r.URL.Path) {
			var theirs map[string][]T
			_ = json.Unmarshal(answer, &theirs) // a peer that is leaving may break off
			own = append(own, theirs[key]...)
		}
	}
	return map[string][]T{key: own}
}

// passToHolder has the peer that holds a checkpoint answer. It returns nil if that is for this pool to do.
func (g *Gateway) passToHolder(w http.ResponseWriter, r *http.Request, checkpoint string, body []byte) error {
	holder, named := cluster.Owner(checkpoint)
	if g.config.Cluster == nil || originOf(r).peer || !named || !g.config.Cluster.Has(holder, false) {
		return nil
	}
	return cmp.Or(g.forward(w, r, holder, body, false), errAnswered)
}
