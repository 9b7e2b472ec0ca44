//go:build linux

package gateway

import (
	"crypto/sha256"
	"crypto/subtle"
	"fmt"
	"math"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strings"

	"github.com/openenvvm/openenvvm/internal/network"
)

// guard answers a request that may not come in, and otherwise takes the token off it.
func (g *Gateway) guard(w http.ResponseWriter, r *http.Request) (allowed bool) {
	var refusal *apiError
	switch {
	case originOf(r).peer: // it has been through that peer's guard
	case isCrossOrigin(r):
		refusal = &apiError{http.StatusForbidden, "cross_origin", "a web page from another origin may not use this pool"}
	case g.config.Token == "" && isBrowser(r) && !isUnforgeable(r.Host):
		refusal = &apiError{http.StatusForbidden, "cross_origin", "a browser may reach a pool that has no --token only as localhost or by its address"}
	case g.config.Token != "" && !g.hasToken(r):
		w.Header().Set("WWW-Authenticate", `Basic realm="openenvvm"`)
		refusal = &apiError{http.StatusUnauthorized, "unauthorized", `send the pool's token as "Authorization: Bearer TOKEN", or in the URL as http://x:TOKEN@host`}
	case r.ContentLength > bodyLimit(r):
		refusal = tooLarge(MaxBody)
	}
	if refusal != nil {
		writeError(w, refusal)
		return false
	}
	if g.config.Token != "" {
		r.Header.Del("Authorization")
	}
	return true
}

// bodyLimit leaves a file to the guest's disk, since it only streams through the pool.
func bodyLimit(r *http.Request) int64 {
	if r.Method == http.MethodPut && strings.HasPrefix(r.URL.Path, "/_vm/sessions/") && strings.HasSuffix(r.URL.Path, "/files") {
		return math.MaxInt64
	}
	return MaxBody
}

// guardGuests keeps a guest from commands, files and its own egress. Its pages share the pool's origin, and --allow-host can open the pool's port to it.
func (g *Gateway) guardGuests(r *http.Request) *apiError {
	conn, _ := r.Context().Value(connKey{}).(net.Conn)
	switch {
	case originOf(r).peer:
	case r.Header.Get("Sec-Fetch-Site") != "", isBrowser(r) && (g.config.Token == "" || r.Header.Get("Origin") != ""):
		return &apiError{http.StatusForbidden, "cross_origin", "a web page may not run commands, move files or change egress"}
	case g.config.Token == "" && conn != nil && network.IsFromGuest(conn):
		return &apiError{http.StatusForbidden, "forbidden", "a guest may not run commands, move files or change egress in a pool that has no --token"}
	}
	return nil
}

func (g *Gateway) hasToken(r *http.Request) bool {
	scheme, given, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	if _, password, isBasic := r.BasicAuth(); isBasic {
		// Clients differ on whether they undo a URL's escapes.
		unescaped, _ := url.PathUnescape(password)
		return g.isToken(password) || g.isToken(unescaped)
	}
	return strings.EqualFold(scheme, "Bearer") && g.isToken(strings.TrimSpace(given))
}

// isToken compares digests, so that the time taken tells nothing, not even the length.
func (g *Gateway) isToken(text string) bool {
	given, want := sha256.Sum256([]byte(text)), sha256.Sum256([]byte(g.config.Token))
	return subtle.ConstantTimeCompare(given[:], want[:]) == 1
}

// isCrossOrigin covers GET too, which can start a VM or open a socket.
func isCrossOrigin(r *http.Request) bool {
	if site := r.Header.Get("Sec-Fetch-Site"); site != "" {
		return site != "same-origin" && site != "none"
	}
	origin := r.Header.Get("Origin")
	parsed, err := url.Parse(origin)
	return origin != "" && (err != nil || !strings.EqualFold(parsed.Host, r.Host))
}

// isBrowser allows for WebSocket libraries that send an Origin of their own. A
// page can change its User-Agent for a fetch, but not for a socket.
func isBrowser(r *http.Request) bool {
	return strings.HasPrefix(r.UserAgent(), "Mozilla/") || r.Header.Get("Origin") != "" && !isSocket(r)
}

// isUnforgeable reports a host that a stranger's page cannot come from by
// pointing a name of their own at this machine.
func isUnforgeable(host string) bool {
	name := strings.ToLower((&url.URL{Host: host}).Hostname())
	_, err := netip.ParseAddr(name)
	return err == nil || name == "localhost" || strings.HasSuffix(name, ".localhost")
}

func tooLarge(limit int64) *apiError {
	return &apiError{http.StatusRequestEntityTooLarge, "too_large", fmt.Sprintf("the body is over the limit of %d KiB", limit>>10)}
}
