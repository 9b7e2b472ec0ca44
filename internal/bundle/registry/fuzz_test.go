package registry

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"
)

func FuzzAManifestNamesNothingOutsideItsPackage(f *testing.F) {
	for _, file := range [][2]string{{"vmlinux", "3"}, {"../vmlinux", "3"}, {"/etc/passwd", "3"}, {"seal", "3"}, {"rootfs.ext4", "-1"}, {"rootfs.ext4", "9999999999999999"}} {
		f.Add(fmt.Appendf(nil, `{"config": {"mediaType": %q}, "layers": [{"mediaType": %q, "digest": "sha256:%s", "annotations": {%q: %q, %q: %q}}]}`,
			configType, fileType, strings.Repeat("0", 64), nameKey, file[0], sizeKey, file[1]))
	}
	f.Fuzz(func(t *testing.T, manifest []byte) {
		files, _ := parseManifest(manifest)
		for _, f := range files {
			if filepath.Base(f.name) != f.name || f.name == "seal" || f.size < 0 || f.size > maxFile {
				t.Errorf("accepted %+v", f)
			}
		}
	})
}
