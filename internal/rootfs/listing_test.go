//go:build linux

package rootfs

import (
	"archive/tar"
	"bytes"
	"encoding/binary"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

func listingOf(times fileTimes, texts ...string) []byte {
	out, _ := binary.Append(nil, binary.LittleEndian, listingRecord{times, uint16(len(texts))})
	for _, text := range texts {
		out = append(binary.LittleEndian.AppendUint16(out, uint16(len(text))), text...)
	}
	return out
}

func TestAListingGivesAnExportItsTimesAndAttributes(t *testing.T) {
	var listing Listing
	entry := listingOf(fileTimes{timestamp{0x10, 1}, timestamp{0x20, 2}, timestamp{0x30, 3}}, "/file", "user.note", "kept")
	if err := listing.Read(bytes.NewReader(entry)); err != nil {
		t.Fatal(err)
	}
	var exported bytes.Buffer
	out := tar.NewWriter(&exported)
	if err := out.WriteHeader(&tar.Header{Name: "file", ModTime: time.Unix(0x10, 0)}); err != nil || out.Close() != nil {
		t.Fatal(err)
	}
	disk := filepath.Join(t.TempDir(), "disk")
	if _, err := WriteExported(disk, &exported, listing, nil); err != nil {
		t.Fatal(err)
	}
	wantSound(t, disk)
	stat, err := exec.Command("debugfs", "-R", "stat /file", disk).Output()
	// The nanoseconds stand above two bits of the seconds.
	for _, want := range []string{"mtime: 0x00000010:00000004", "atime: 0x00000010:00000004", " ctime: 0x00000020:00000008", "crtime: 0x00000030:0000000c", `"kept"`} {
		if !strings.Contains(string(stat), want) {
			t.Errorf("%s is missing from %s, %v", want, stat, err)
		}
	}

	for _, damaged := range [][]byte{entry[:len(entry)-1], entry[:5], listingOf(fileTimes{}), listingOf(fileTimes{}, "/file", "user.note")} {
		if listing.Read(bytes.NewReader(damaged)) == nil {
			t.Errorf("%q was accepted", damaged)
		}
	}
}
