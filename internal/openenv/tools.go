package openenv

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
)

// Refusal is the answer of a server that made no session.
type Refusal struct {
	Status int
	Body   []byte
}

func (r *Refusal) Error() string {
	return fmt.Sprintf("the server made no session (status %d): %.300s", r.Status, r.Body)
}

// RPCBody returns a JSON-RPC request.
func RPCBody(method string, params Object) []byte {
	return encode(Object{"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
}

// CreateSession sends a call of [MethodCreate], and returns the session's id or a [*Refusal].
func (c *Client) CreateSession(ctx context.Context, header http.Header, call []byte) (string, error) {
	status, body, err := c.send(ctx, http.MethodPost, "/mcp", header, string(call))
	if err != nil {
		return "", err
	}
	var reply struct {
		Result struct {
			SessionID string `json:"session_id"`
		}
	}
	if json.Unmarshal(body, &reply) != nil || reply.Result.SessionID == "" {
		return "", &Refusal{Status: status, Body: body}
	}
	return reply.Result.SessionID, nil
}

// CloseSession ends a session that CreateSession made, if the server still has it.
func (c *Client) CloseSession(ctx context.Context, id string) {
	_, _, _ = c.Do(ctx, http.MethodPost, "/mcp", string(RPCBody(MethodClose, Object{"session_id": id})))
}
