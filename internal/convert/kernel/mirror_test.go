package kernel

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/ProtonMail/go-crypto/openpgp"
	"github.com/ProtonMail/go-crypto/openpgp/armor"
	"github.com/ProtonMail/go-crypto/openpgp/clearsign"
	"github.com/ProtonMail/go-crypto/openpgp/packet"
	"github.com/ulikunitz/xz"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/store/cache"
)

var arm64Image = strings.Repeat("\x00", 0x38) + "ARM\x64"

// through returns what a writer makes of text.
func through(t *testing.T, text string, open func(io.Writer) (io.WriteCloser, error)) string {
	var out bytes.Buffer
	w, err := open(&out)
	if err == nil {
		_, err = io.WriteString(w, text)
		err = errors.Join(err, w.Close())
	}
	if err != nil {
		t.Fatal(err)
	}
	return out.String()
}

func packXZ(t *testing.T, text string) string {
	return through(t, text, func(w io.Writer) (io.WriteCloser, error) { return xz.NewWriter(w) })
}

func newDeb(t *testing.T) string {
	var files bytes.Buffer
	out := tar.NewWriter(&files)
	for name, text := range map[string]string{
		"./boot/vmlinuz-6.12.1": arm64Image, "./lib/overlay.ko.xz": packXZ(t, "second"), "./lib/virtio_blk.ko.xz": packXZ(t, "first"), "./lib/zfs.ko.xz": "unused",
	} {
		_ = out.WriteHeader(&tar.Header{Name: name, Size: int64(len(text))})
		_, _ = io.WriteString(out, text)
	}
	_ = out.Close()
	data := packXZ(t, files.String())
	return fmt.Sprintf("!<arch>\n%-48s%-10d`\nodd\n%-48s%-10d`\n%s", "control.tar.xz", 3, "data.tar.xz", len(data), data)
}

func newKey(t *testing.T) *openpgp.Entity {
	key, err := openpgp.NewEntity("archive", "", "", &packet.Config{Algorithm: packet.PubKeyAlgoEdDSA})
	if err != nil {
		t.Fatal(err)
	}
	return key
}

func TestOnlyAKernelThatTheArchiveSignedIsTaken(t *testing.T) {
	const release, index, pool = "/dists/" + suite + "/InRelease", "/dists/" + suite + "/main/binary-arm64/Packages.xz", "/pool/kernel.deb"
	key, deb := newKey(t), newDeb(t)
	packages := packXZ(t, fmt.Sprintf("Package: linux-image-6.12-cloud-arm64\nDepends: linux-image-6.12.1-cloud-arm64 (= 1)\n\n"+
		"Package: linux-image-6.12.1-cloud-arm64\nFilename: pool/kernel.deb\nSize: %d\nSHA256: %x\n", len(deb), sha256.Sum256([]byte(deb))))
	sign := func(key *openpgp.Entity, codename string, valid time.Duration) string {
		text := fmt.Sprintf("Codename: %s\nValid-Until: %s\nSHA256:\n %x  %d main/binary-arm64/Packages.xz\n",
			codename, time.Now().Add(valid).UTC().Format(time.RFC1123), sha256.Sum256([]byte(packages)), len(packages))
		return through(t, text, func(w io.Writer) (io.WriteCloser, error) { return clearsign.Encode(w, key.PrivateKey, nil) })
	}
	var public bytes.Buffer
	_ = key.Serialize(&public)
	armoured := through(t, public.String(), func(w io.Writer) (io.WriteCloser, error) { return armor.Encode(w, openpgp.PublicKeyType, nil) })

	for name, c := range map[string]struct{ path, text, phrase string }{
		"a sound archive":   {},
		"another's key":     {release, sign(newKey(t), suite, time.Hour), "Debian's signature"},
		"an edited index":   {release, strings.Replace(sign(key, suite, time.Hour), "SHA256:\n", "SHA256: \nMore: x\n", 1), "Debian's signature"},
		"no signature":      {release, "<html>Please log in</html>", "not signed"},
		"a stale index":     {release, sign(key, suite, -time.Hour), "expired"},
		"another suite":     {release, sign(key, "bullseye-security", time.Hour), "bullseye"},
		"an edited listing": {index, packXZ(t, "Package: other\n"), "digest"},
		"an edited package": {pool, strings.Replace(deb, "odd", "bad", 1), "digest"},
	} {
		t.Run(name, func(t *testing.T) {
			files := map[string]string{release: sign(key, suite, time.Hour), index: packages, pool: deb}
			files[c.path] = c.text
			server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { _, _ = io.WriteString(w, files[r.URL.Path]) }))
			defer server.Close()
			t.Setenv(cache.Variable, t.TempDir())
			t.Setenv(MirrorVariable, server.URL+"/")
			dir := t.TempDir()
			err := newMirror([]byte(armoured)).fetchKernel(t.Context(), "arm64", dir, func(string, int64, int64) {})
			image, _ := os.ReadFile(filepath.Join(dir, bundle.KernelFile))
			packed, _ := os.ReadFile(filepath.Join(dir, bundle.ModulesFile))
			if c.phrase != "" && (err == nil || !strings.Contains(err.Error(), c.phrase) || image != nil) {
				t.Errorf("got %v, want %q and no kernel", err, c.phrase)
			}
			want := packModules(map[string][]byte{"virtio_blk": []byte("first"), "overlay": []byte("second")})
			if c.phrase == "" && (err != nil || string(image) != arm64Image || !bytes.Equal(packed, want)) {
				t.Errorf("got %v, a kernel of %d bytes and modules of %d", err, len(image), len(packed))
			}
		})
	}
}
