//go:build linux

package rootfs

import (
	"archive/tar"
	"bytes"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// exportedFile is a member of an export, and the second of its times.
type exportedFile struct {
	tar.Header
	content string
	second  int64
}

func fileAt(second int64, name, content string) exportedFile {
	return exportedFile{tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: 0o644, Uid: 70000, Size: int64(len(content))}, content, second}
}

func folderAt(second int64, name string) exportedFile {
	return exportedFile{Header: tar.Header{Typeflag: tar.TypeDir, Name: name, Mode: 0o755}, second: second}
}

func linkAt(second int64, kind byte, name, target string) exportedFile {
	return exportedFile{Header: tar.Header{Typeflag: kind, Name: name, Mode: 0o777, Linkname: target}, second: second}
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func listingOfAll(files []exportedFile) (listing []byte) {
	for _, f := range files {
		listing = append(listing, listingOf(fileTimes{timestamp{f.second, 1}, timestamp{f.second + 1, 2}, timestamp{f.second + 2, 3}}, f.Name)...)
	}
	return listing
}

func tarOfAll(t testing.TB, files ...exportedFile) io.Reader {
	var archive bytes.Buffer
	out := tar.NewWriter(&archive)
	for _, f := range files {
		must(t, out.WriteHeader(&f.Header))
		_, _ = out.Write([]byte(f.content)) // Close repeats any error
	}
	must(t, out.Close())
	return &archive
}

func wholeDisk(t testing.TB, files []exportedFile) string {
	var listing Listing
	must(t, listing.Read(bytes.NewReader(listingOfAll(files))))
	disk := filepath.Join(t.TempDir(), "disk")
	_, err := WriteExported(disk, tarOfAll(t, files...), listing, nil)
	must(t, err)
	return disk
}

func openEarlier(t testing.TB, disk string) (*Earlier, error) {
	file, err := os.Open(disk)
	must(t, err)
	t.Cleanup(func() { _ = file.Close() })
	return ReadEarlier(file)
}

func patchedDisk(t *testing.T, changes ...exportedFile) (string, error) {
	earlier, err := openEarlier(t, wholeDisk(t, firstFiles))
	must(t, err)
	disk := filepath.Join(t.TempDir(), "disk")
	_, err = earlier.WritePatched(disk, tarOfAll(t, slices.Insert(changes, 0, fileAt(0, "listing", string(listingOfAll(changes))))...))
	return disk, err
}

var firstFiles = []exportedFile{
	folderAt(10, "/app"), fileAt(10, "/app/.env", ""), fileAt(10, "/app/main.py", strings.Repeat("secret", 1000)),
	linkAt(10, tar.TypeSymlink, "/app/long", strings.Repeat("x", 100)), linkAt(10, tar.TypeSymlink, "/app/short", "main.py"),
	fileAt(10, "/kept", "kept"), linkAt(10, tar.TypeLink, "/kept too", "/kept"),
}

func TestAPatchedDiskIsTheDiskThatWouldBeWrittenWhole(t *testing.T) {
	for _, second := range []int64{20, -1 << 20, 1 << 32} {
		later := slices.Clone(firstFiles)
		later[2] = fileAt(second, "/app/main.py", strings.Repeat("shorter", 600))
		for i := range 5 {
			later[i].second = second
		}
		patched, err := patchedDisk(t, slices.Clone(later[:5])...)
		must(t, err)
		got, _ := os.ReadFile(patched)
		if want, _ := os.ReadFile(wholeDisk(t, later)); len(want) == 0 || !bytes.Equal(got, want) {
			t.Errorf("with times at %d, the disks differ", second)
		}
	}
}

func TestAChangeToTheLayoutIsRefused(t *testing.T) {
	private := fileAt(20, "/app/.env", "")
	private.Mode = 0o600
	for want, change := range map[string]exportedFile{
		"is new":           fileAt(20, "/app/new.py", ""),
		"number of blocks": fileAt(20, "/app/main.py", "short"),
		"mode or owner":    private,
		"its type":         folderAt(20, "/app/.env"),
		"hard links":       fileAt(20, "/kept", "edit"),
		"its target":       linkAt(20, tar.TypeSymlink, "/app/short", "other"),
	} {
		if _, err := patchedDisk(t, change); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s gave %v, want %q", change.Name, err, want)
		}
	}
}

func TestStampsAreTheListedTimes(t *testing.T) {
	earlier, err := openEarlier(t, wholeDisk(t, firstFiles))
	must(t, err)
	stamps := string(earlier.Stamps(map[string]bool{"/kept": true}, []string{"/run/own"}))
	for stamp, want := range map[string]bool{"/app/main.py\x0010000000001 11000000002\x00": true, "/run/own\x00-\x00": true, "/kept\x00": false} {
		if strings.Contains(stamps, stamp) != want {
			t.Errorf("whether %q is among %q should be %t", stamp, stamps, want)
		}
	}
	if got := earlier.Contents().DotEnvs; !slices.Equal(got, []string{"/app/.env"}) {
		t.Errorf("the .env files are %q", got)
	}
}

// FuzzReadEarlier damages a disk, as a package at the output may be a stranger's.
func FuzzReadEarlier(f *testing.F) {
	sound, err := os.ReadFile(wholeDisk(f, firstFiles))
	must(f, err)
	for _, at := range []uint32{1024, 1024 + 0x28, blockSize + inodeTableField} {
		f.Add(at, []byte{0xff, 0xff, 0x0f, 0})
		f.Add(at, []byte{2, 0, 0, 0})
	}
	f.Fuzz(func(t *testing.T, at uint32, damage []byte) {
		damaged, disk := slices.Clone(sound), filepath.Join(t.TempDir(), "disk")
		copy(damaged[int(at)%len(damaged):], damage)
		must(t, os.WriteFile(disk, damaged, 0o600))
		earlier, err := openEarlier(t, disk)
		if err == nil && (len(earlier.Stamps(nil, nil)) == 0 || len(earlier.Contents().PythonLibs) > 0) {
			t.Error("the disk was misread")
		}
	})
}
