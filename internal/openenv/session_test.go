package openenv

import (
	"context"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/coder/websocket"
)

func TestAnIdleSessionAnswersPings(t *testing.T) {
	pinged := make(chan error)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		conn, err := websocket.Accept(w, r, nil)
		if err != nil {
			pinged <- err
			return
		}
		defer conn.CloseNow()
		ctx, cancel := context.WithTimeout(conn.CloseRead(t.Context()), time.Minute)
		defer cancel()
		pinged <- conn.Ping(ctx)
	}))
	defer server.Close()
	client := NewClient(server.URL)
	defer client.Close()

	session, err := client.Connect(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	defer session.Close(t.Context())
	if err := <-pinged; err != nil {
		t.Errorf("the server's ping: %v", err)
	}
}
