package source

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/docker/go-units"
	"golang.org/x/sync/errgroup"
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

// download goes through the Hub's "resolve" route, which gives a large file
// itself where git would give its pointer.
func (s Source) download(ctx context.Context, dir string, detail func(string)) error {
	hub, err := newHub()
	if err != nil {
		return err
	}
	defer hub.client.CloseIdleConnections()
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
			if err := hub.get(ctx, address, func(body io.Reader, _ string) error { return file.write(dir, body) }); err != nil {
				return fmt.Errorf("%s: %w", file.Path, err)
			}
			return nil
		})
	}
	return downloads.Wait()
}

func (f spaceFile) write(dir string, body io.Reader) (err error) {
	path := filepath.Join(dir, f.Path)
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	out, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o644)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, out.Close()) }()
	hash := sha256.New()
	size, err := io.Copy(io.MultiWriter(out, hash), io.LimitReader(body, f.Size+1))
	if err != nil {
		return err
	}
	if size != f.Size || f.LFS != nil && hex.EncodeToString(hash.Sum(nil)) != f.LFS.OID {
		return errors.New("what came is not the file that the Hub lists; try again")
	}
	// The Hub lists no modes, so whatever looks like a program becomes one.
	start := make([]byte, 4)
	_, _ = out.ReadAt(start, 0)
	if strings.HasPrefix(string(start), "#!") || string(start) == "\x7fELF" {
		return out.Chmod(0o755)
	}
	return out.Chmod(0o644)
}

func (h *hub) getJSON(ctx context.Context, address string, into any) (next string, err error) {
	err = h.get(ctx, address, func(body io.Reader, nextPage string) error {
		next = nextPage
		if err := json.NewDecoder(body).Decode(into); err != nil {
			return fmt.Errorf("the answer is not the Hub's (%w); check HF_ENDPOINT", err)
		}
		return nil
	})
	return next, err
}
