package source

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/docker/go-units"
	"golang.org/x/sync/errgroup"

	"github.com/openenvvm/openenvvm/internal/network/download"
)

// parallelDownloads is what the Hub's own client uses.
const parallelDownloads = 8

func cutSpace(text string) (space string, ok bool) {
	for _, prefix := range []string{"hf://spaces/", "hf://", "hf:", defaultEndpoint + "/spaces/"} {
		if space, ok := strings.CutPrefix(text, prefix); ok {
			return strings.Replace(strings.TrimSuffix(space, "/"), "/tree/", "@", 1), true
		}
	}
	return "", false
}

func parseSpace(text string) (Source, error) {
	name, revision, _ := strings.Cut(text, "@")
	if !regexp.MustCompile(`^\w[\w.-]*/\w[\w.-]*$`).MatchString(name) {
		return Source{}, fmt.Errorf("%q is not the name of a Space; write hf:ORG/SPACE or hf:ORG/SPACE@REVISION", text)
	}
	return Source{Kind: Space, Location: name, Revision: revision}, nil
}

// spaceFile is an entry of the Hub's listing.
type spaceFile struct {
	Type, Path string
	Size       int64
	LFS        *struct{ OID string }
}

// download puts a Space's files into dir, and returns its variables.
func (s Source) download(ctx context.Context, dir string, detail func(string)) (map[string]string, error) {
	hub, err := newHub(detail)
	if err != nil {
		return nil, err
	}
	defer hub.client.HTTP.CloseIdleConnections()
	if err := s.downloadFiles(ctx, hub, dir, detail); err != nil {
		return nil, err
	}
	var settings map[string]struct{ Value string }
	_, err = hub.getJSON(ctx, hub.endpoint+"/api/spaces/"+s.Location+"/variables", &settings)
	if refused := new(download.StatusError); errors.As(err, &refused) && refused.Code < http.StatusTooManyRequests {
		// Mirrors do not have this route.
		detail(fmt.Sprintf("Using only the manifest's variables, as the request for the Space's got status %d", refused.Code))
		return nil, nil
	}
	variables := map[string]string{}
	for name, setting := range settings {
		variables[name] = setting.Value
	}
	return variables, err
}

// downloadFiles goes through the Hub's "resolve" route, which gives a large file
// itself where git would give its pointer.
func (s Source) downloadFiles(ctx context.Context, hub *hub, dir string, detail func(string)) (err error) {
	// Every file comes from one commit, even if the branch moves meanwhile.
	var commit struct{ SHA string }
	if _, err := hub.getJSON(ctx, hub.endpoint+"/api/spaces/"+s.Location+"/revision/"+url.PathEscape(cmp.Or(s.Revision, "main")), &commit); err != nil {
		return err
	}
	var files []spaceFile
	for next := hub.endpoint + "/api/spaces/" + s.Location + "/tree/" + url.PathEscape(commit.SHA) + "?recursive=true"; next != ""; {
		var page []spaceFile
		if next, err = hub.getJSON(ctx, next, &page); err != nil {
			return err
		}
		files = append(files, page...)
	}

	downloads, ctx := errgroup.WithContext(ctx)
	downloads.SetLimit(parallelDownloads)
	for _, file := range files {
		if file.Type != "file" {
			continue
		}
		downloads.Go(func() error {
			if !filepath.IsLocal(file.Path) {
				return fmt.Errorf("the name %q leads out of the Space", file.Path)
			}
			if file.LFS != nil {
				detail(fmt.Sprintf("%s (%s)", file.Path, units.BytesSize(float64(file.Size))))
			}
			address := hub.endpoint + (&url.URL{Path: "/spaces/" + s.Location + "/resolve/" + commit.SHA + "/" + file.Path}).EscapedPath()
			if err := file.fetch(ctx, hub, address, filepath.Join(dir, file.Path)); err != nil {
				return fmt.Errorf("%s: %w", file.Path, err)
			}
			return nil
		})
	}
	return downloads.Wait()
}

func (f spaceFile) fetch(ctx context.Context, hub *hub, address, path string) (err error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	wanted := download.File{URL: address, Size: f.Size}
	if f.LFS != nil {
		wanted.SHA256 = f.LFS.OID
	}
	if err := hub.client.Fetch(ctx, wanted, path); err != nil {
		return err
	}
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	// The Hub lists no modes, so whatever looks like a program becomes one.
	start := make([]byte, 4)
	_, _ = file.ReadAt(start, 0)
	if strings.HasPrefix(string(start), "#!") || string(start) == "\x7fELF" {
		return os.Chmod(path, 0o755)
	}
	return os.Chmod(path, 0o644)
}
