package source

import (
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"
)

func TestAPublicSpaceComesThroughAStaleTokenARateLimitAndACut(t *testing.T) {
	var downloads atomic.Int64
	mux := http.NewServeMux()
	for route, answer := range map[string]string{
		"revision/main": `{"sha": "c0ffee"}`, "tree/c0ffee": `[{"type": "file", "path": "data", "size": 10}]`, "variables": `{"MODE": {"value": "hard"}}`,
	} {
		mux.HandleFunc("/api/spaces/org/game/"+route, func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, answer) })
	}
	mux.HandleFunc("/spaces/org/game/resolve/c0ffee/data", func(w http.ResponseWriter, r *http.Request) {
		switch downloads.Add(1) {
		case 1:
			w.Header().Set("RateLimit", `"resolvers";r=0;t=1`)
			w.WriteHeader(http.StatusTooManyRequests)
		case 2:
			w.Header().Set("Content-Length", "10")
			_, _ = io.WriteString(w, "01234")
		default:
			// Only a client that resumes gets the right start.
			http.ServeContent(w, r, "", time.Time{}, strings.NewReader("xxxxx56789"))
		}
	})
	hub := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "" {
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		mux.ServeHTTP(w, r)
	}))
	defer hub.Close()
	t.Setenv("HF_ENDPOINT", hub.URL)
	t.Setenv("HF_TOKEN", "hf_expired")

	var told string
	tree, err := Source{Kind: Space, Location: "org/game"}.Fetch(t.Context(), filepath.Join(t.TempDir(), "source"), func(text string) { told += text })
	data, _ := os.ReadFile(filepath.Join(tree.Dir, "data"))
	if err != nil || string(data) != "0123456789" || tree.Variables["MODE"] != "hard" || !strings.Contains(told, "Waiting 1s") {
		t.Errorf("got %+v, %q and %v, after %q", tree, data, err, told)
	}
}
