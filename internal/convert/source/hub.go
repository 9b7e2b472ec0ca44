package source

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"time"
)

const (
	defaultEndpoint = "https://huggingface.co"
	attempts        = 3
)

// hub is a client of the Hugging Face Hub, with the settings of the Hub's own.
type hub struct {
	endpoint string
	client   *http.Client
}

func newHub() (*hub, error) {
	endpoint := strings.TrimRight(cmp.Or(os.Getenv("HF_ENDPOINT"), defaultEndpoint), "/")
	parsed, err := url.Parse(endpoint)
	if err != nil || parsed.Host == "" {
		return nil, fmt.Errorf("HF_ENDPOINT is %q; write an address such as %s", Redact(endpoint), defaultEndpoint)
	}
	transport := http.DefaultTransport.(*http.Transport).Clone()
	transport.ResponseHeaderTimeout = time.Minute
	return &hub{endpoint, &http.Client{Transport: tokenTransport{transport, parsed, hubToken()}}}, nil
}

func hubToken() string {
	home, _ := os.UserHomeDir()
	settings := cmp.Or(os.Getenv("HF_HOME"), filepath.Join(cmp.Or(os.Getenv("XDG_CACHE_HOME"), filepath.Join(home, ".cache")), "huggingface"))
	saved, _ := os.ReadFile(cmp.Or(os.Getenv("HF_TOKEN_PATH"), filepath.Join(settings, "token")))
	return strings.TrimSpace(cmp.Or(os.Getenv("HF_TOKEN"), string(saved)))
}

// tokenTransport gives the token to the Hub, and not to the stores that it redirects to.
type tokenTransport struct {
	*http.Transport
	hub   *url.URL
	token string
}

func (t tokenTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	if t.token != "" && r.URL.Scheme == t.hub.Scheme && r.URL.Host == t.hub.Host {
		r = r.Clone(r.Context())
		r.Header.Set("Authorization", "Bearer "+t.token)
	}
	return t.Transport.RoundTrip(r)
}

// refusal is an answer that asking again would not change.
type refusal struct{ error }

// get hands read the body, and the address of the next page if there is one.
func (h *hub) get(ctx context.Context, address string, read func(body io.Reader, next string) error) error {
	for attempt := 1; ; attempt++ {
		err := h.getOnce(ctx, address, read)
		var onDisk *fs.PathError
		if err == nil || attempt == attempts || errors.As(err, &refusal{}) || errors.As(err, &onDisk) {
			return err
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(time.Duration(attempt) * 500 * time.Millisecond):
		}
	}
}

func (h *hub) getOnce(ctx context.Context, address string, read func(io.Reader, string) error) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return refusal{err}
	}
	response, err := h.client.Do(request)
	if err != nil {
		return fmt.Errorf("%w; check the network, HTTPS_PROXY and HF_ENDPOINT", errors.Unwrap(err))
	}
	defer response.Body.Close()
	switch status := response.StatusCode; {
	case response.Header.Get("X-Error-Code") == "RevisionNotFound":
		return refusal{errors.New("the Space has no such revision; check the part after the @")}
	case status == http.StatusUnauthorized, status == http.StatusForbidden, status == http.StatusNotFound:
		// The Hub does not tell a private Space from one that does not exist.
		return refusal{fmt.Errorf("the Hub answered %s; check the name, and set HF_TOKEN if the Space is private", response.Status)}
	case status != http.StatusOK:
		return fmt.Errorf("the Hub answered %s; try again later", response.Status)
	}
	next := ""
	if link := regexp.MustCompile(`<([^>]+)>\s*;\s*rel="?next`).FindStringSubmatch(response.Header.Get("Link")); link != nil {
		// A mirror may pass on the Hub's own link.
		next = strings.Replace(link[1], defaultEndpoint, h.endpoint, 1)
	}
	return read(response.Body, next)
}
