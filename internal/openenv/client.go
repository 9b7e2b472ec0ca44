package openenv

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"regexp"
	"strings"
	"time"

	"github.com/coder/websocket"
)

// MaxReply is the size of the largest reply that is read, as in the stock client.
const MaxReply = 100 << 20

// Client talks to one server.
type Client struct {
	base string
	http *http.Client
}

// NewClient returns a client for the server at base. The caller closes it.
func NewClient(base string) *Client {
	return &Client{base: strings.TrimSuffix(base, "/"), http: &http.Client{Transport: &http.Transport{Proxy: http.ProxyFromEnvironment, IdleConnTimeout: 2 * time.Second}}}
}

// NewDialClient returns a client for the server that dial reaches. The caller closes it.
func NewDialClient(dial func(context.Context) (net.Conn, error)) *Client {
	return &Client{base: "http://localhost", http: &http.Client{
		Transport: &http.Transport{
			DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) { return dial(ctx) },
			// uvicorn drops a connection after 5 idle seconds, and a request sent just then would be lost.
			IdleConnTimeout:     2 * time.Second,
			MaxIdleConnsPerHost: 64,
			DisableCompression:  true,
		},
		// A redirect could lead to a route that changes something.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}}
}

// Close drops the connections that are kept alive.
func (c *Client) Close() { c.http.CloseIdleConnections() }

// Transport reaches the server, whatever host a request names.
func (c *Client) Transport() http.RoundTripper { return c.http.Transport }

// Do sends a request, with a JSON body unless that is empty.
func (c *Client) Do(ctx context.Context, method, path, body string) (status int, reply []byte, err error) {
	return c.send(ctx, method, path, nil, body)
}

func (c *Client) send(ctx context.Context, method, path string, header http.Header, body string) (status int, reply []byte, err error) {
	request, err := http.NewRequestWithContext(ctx, method, c.base+path, strings.NewReader(body))
	if err != nil {
		return 0, nil, err
	}
	maps.Copy(request.Header, header)
	request.Header.Del("Accept-Encoding") // the reply is read here
	if body != "" {
		request.Header.Set("Content-Type", "application/json")
	}
	response, err := c.http.Do(request)
	if err != nil {
		return 0, nil, err
	}
	defer response.Body.Close()
	reply, err = io.ReadAll(io.LimitReader(response.Body, MaxReply))
	return response.StatusCode, reply, err
}

// Session is one episode's socket.
type Session struct{ conn *websocket.Conn }

// NoSocketError is the answer of a server that has no /ws.
type NoSocketError struct{ Status int }

func (e *NoSocketError) Error() string { return fmt.Sprintf("/ws gave status %d", e.Status) }

// Connect opens /ws. The caller closes the session.
func (c *Client) Connect(ctx context.Context) (*Session, error) {
	// The stock client asks for compression, so a warm-up should too.
	conn, response, err := websocket.Dial(ctx, c.base+"/ws", &websocket.DialOptions{ //nolint:bodyclose // the library closes it
		HTTPClient: c.http, CompressionMode: websocket.CompressionContextTakeover,
	})
	if err != nil && response != nil {
		return nil, &NoSocketError{response.StatusCode}
	} else if err != nil {
		return nil, err
	}
	conn.SetReadLimit(MaxReply)
	return &Session{conn}, nil
}

// Message is what /ws carries, in both directions.
type Message struct {
	Type string          `json:"type"`
	Data json.RawMessage `json:"data,omitempty"`
}

// ServerError is the data of a message of type "error".
type ServerError struct {
	Message string `json:"message"`
	Code    string `json:"code"`
}

func (e *ServerError) Error() string { return fmt.Sprintf("%s (%s)", e.Message, e.Code) }

// Call sends one message and returns the data of its reply, or a [*ServerError].
func (s *Session) Call(ctx context.Context, kind, data string) (json.RawMessage, error) {
	request, err := json.Marshal(Message{Type: kind, Data: json.RawMessage(data)})
	if err != nil {
		return nil, err
	}
	if err := s.conn.Write(ctx, websocket.MessageText, request); err != nil {
		return nil, err
	}
	_, text, err := s.conn.Read(ctx)
	if err != nil {
		return nil, err
	}
	var reply Message
	if err := json.Unmarshal(QuoteNonFinite(text), &reply); err != nil {
		return nil, fmt.Errorf("the reply %.80q is not a message: %w", bytes.TrimSpace(text), err)
	}
	if reply.Type == "error" {
		failure := &ServerError{Message: string(reply.Data)}
		_ = json.Unmarshal(reply.Data, failure) // a hand-written server may send anything
		return nil, failure
	}
	if reply.Data == nil {
		return QuoteNonFinite(text), nil // a hand-written server may use no envelope
	}
	return reply.Data, nil
}

// QuoteNonFinite turns the NaN and Infinity that Python writes, and JSON does not have, into strings.
func QuoteNonFinite(text []byte) []byte {
	if json.Valid(text) {
		return text
	}
	return regexp.MustCompile(`"(?:[^"\\]|\\.)*"|NaN|-?Infinity`).ReplaceAllFunc(text, func(token []byte) []byte {
		if token[0] == '"' {
			return token
		}
		return []byte(`"` + string(token) + `"`)
	})
}

// Close ends the session, and waits until ctx ends for the server to do so too.
// Most servers have room for one, so the next must not come before that.
func (s *Session) Close(ctx context.Context) {
	_, _ = s.Call(ctx, "close", "")
	_ = s.conn.CloseNow()
}
