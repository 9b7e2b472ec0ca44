//go:build linux

package pool

import (
	"context"
	"net/http"
	"net/url"
	"slices"
	"strings"
)

// Handshake is the request that opened a client's socket, as the server should see it.
type Handshake struct {
	// URL has the host, the path "/ws" or "/mcp", and the query.
	URL    url.URL
	Header http.Header
}

// ordinaryHeaders are those that every client or proxy sends, and no environment acts on.
var ordinaryHeaders = []string{
	"Accept", "Accept-Encoding", "Accept-Language", "Cache-Control", "Connection", "Forwarded", "Pragma", "Upgrade", "User-Agent", "Via",
	"Sec-Websocket-Extensions", "Sec-Websocket-Key", "Sec-Websocket-Version", "X-Real-Ip", "X-Request-Id",
}

// ordinary reports whether a socket that was opened ahead can stand for this one.
func (h Handshake) ordinary() bool {
	for name := range h.Header {
		if !slices.Contains(ordinaryHeaders, name) && !strings.HasPrefix(name, "X-Forwarded-") {
			return false
		}
	}
	return h.URL.Path == "/ws" && h.URL.RawQuery == ""
}

// connect gives a client the link: the one that is open if that will do, or else a new one.
func (g *instance) connect(ctx context.Context, a *Attachment) error {
	h := a.handshake
	if l := g.link; l == nil || !l.used() {
		g.pool.keepSocket.Store(h.ordinary() && g.toolsID == "")
	}
	if l := g.link; l != nil && l.failure() == nil && l.path == h.URL.Path && (l.used() || h.ordinary()) {
		l.listen(a)
		return nil
	}
	closing, cancel := context.WithTimeout(ctx, CloseGrace)
	defer cancel()
	g.closeLink(closing)

	target := h.URL
	if g.toolsID != "" && target.Path == "/ws" {
		target.RawQuery = strings.TrimPrefix(target.RawQuery+"&session_id="+url.QueryEscape(g.toolsID), "&")
	}
	conn, err := g.dial(ctx, &target, h.Header)
	if err != nil {
		return err
	}
	g.adopt(conn, target.Path, a, true)
	return nil
}

// dropSpareLink closes a socket that was opened ahead and is not wanted. Most
// servers have room for one session, which it would take.
func (g *instance) dropSpareLink(ctx context.Context) {
	if g.link != nil && !g.link.used() {
		g.pool.keepSocket.Store(false)
		ctx, cancel := context.WithTimeout(ctx, CloseGrace)
		defer cancel()
		g.closeLink(ctx)
	}
}
