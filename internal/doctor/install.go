package doctor

import (
	"archive/tar"
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"time"

	"github.com/openenvvm/openenvvm/internal/store/flush"
	"github.com/openenvvm/openenvvm/internal/store/workdir"
)

// DefaultRelease is the Firecracker that the tests were run on.
const DefaultRelease = "v1.16.1"

// ReleasesVariable names the environment variable that gives a mirror of Firecracker's releases.
const ReleasesVariable = "OPENENVVM_FIRECRACKER_RELEASES"

const (
	releases    = "https://github.com/firecracker-microvm/firecracker/releases/download"
	maxDownload = 256 << 20
)

// DefaultDir returns a folder that is usually on this user's PATH.
func DefaultDir() string {
	if home, err := os.UserHomeDir(); err == nil && os.Geteuid() != 0 {
		return filepath.Join(home, ".local", "bin")
	}
	return "/usr/local/bin"
}

// Install puts a release's firecracker and jailer in dir, once the archive has the digest that is published beside it.
func Install(ctx context.Context, release, dir string) error {
	arch := map[string]string{"linux/amd64": "x86_64", "linux/arm64": "aarch64"}[runtime.GOOS+"/"+runtime.GOARCH]
	release = "v" + strings.TrimPrefix(release, "v")
	if arch == "" {
		return errors.New("firecracker runs on Linux for amd64 and arm64 only")
	} else if !regexp.MustCompile(`^v\d+\.\d+\.\d+$`).MatchString(release) {
		return fmt.Errorf("%q is not a release of Firecracker; write one such as %s", release, DefaultRelease)
	}
	suffix := "-" + release + "-" + arch
	address := strings.TrimSuffix(cmp.Or(os.Getenv(ReleasesVariable), releases), "/") + "/" + release + "/firecracker" + suffix + ".tgz"
	stated, err := download(ctx, address+".sha256.txt")
	if err != nil {
		return err
	}
	packed, err := download(ctx, address)
	if err != nil {
		return err
	}
	if digest := fmt.Appendf(nil, "%x", sha256.Sum256(packed)); !bytes.HasPrefix(bytes.ToLower(stated), digest) {
		return fmt.Errorf("%s does not have its published SHA-256, so nothing was installed; try again, or check the proxy", path.Base(address))
	}

	var work *workdir.Dir
	if err = os.MkdirAll(dir, 0o755); err == nil {
		work, err = workdir.New(dir, ".openenvvm-install-")
	}
	if err != nil {
		return fmt.Errorf("%w; use sudo, or choose another --dir", err)
	}
	defer work.Remove()
	programs := []string{"jailer", "firecracker"}
	for _, name := range programs {
		if err := extract(packed, name+suffix, filepath.Join(work.Path, name)); err != nil {
			return fmt.Errorf("taking %s from the release: %w", name, err)
		}
	}
	if err := flush.Files(work.Path); err != nil {
		return err
	}
	for _, name := range programs {
		if err := os.Rename(filepath.Join(work.Path, name), filepath.Join(dir, name)); err != nil {
			return err
		}
	}
	return nil
}

func download(ctx context.Context, address string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Minute)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", ReleasesVariable, err)
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, fmt.Errorf("%w; check the network and HTTPS_PROXY, or set %s to a mirror", err, ReleasesVariable)
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("%s gave %s; check --firecracker-version", request.URL.Redacted(), response.Status)
	}
	return io.ReadAll(http.MaxBytesReader(nil, response.Body, maxDownload))
}

func extract(packed []byte, name, to string) error {
	unpacked, err := gzip.NewReader(bytes.NewReader(packed))
	if err != nil {
		return err
	}
	for in := tar.NewReader(unpacked); ; {
		header, err := in.Next()
		if errors.Is(err, io.EOF) {
			return errors.New("it is not there")
		} else if err != nil {
			return err
		}
		if path.Base(header.Name) == name && header.Typeflag == tar.TypeReg && header.Size <= maxDownload {
			program, err := io.ReadAll(in)
			return cmp.Or(err, os.WriteFile(to, program, 0o755), os.Chmod(to, 0o755))
		}
	}
}
