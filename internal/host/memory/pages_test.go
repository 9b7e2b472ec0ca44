//go:build linux

package memory

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
)

func TestACloneGetsItsParentsPagesButKeepsWhatItsVMMWrote(t *testing.T) {
	// It is larger than one read of the page map covers.
	const size, id, far = 160 << 20, 4096, 150 << 20
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	path := filepath.Join(t.TempDir(), "guest")
	file, err := os.Create(path)
	check(err)
	defer file.Close()
	check(file.Truncate(size))
	load := func(generation string) []byte {
		guest, err := unix.Mmap(int(file.Fd()), 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE)
		check(err)
		copy(guest[id:], generation)
		return guest
	}

	parent := load("the parent's id.")
	copy(parent[id+16:], "beside it")
	copy(parent[far:], "far away")
	var saved bytes.Buffer
	check(SaveChanges(&saved, os.Getpid(), "guest"))
	check(unix.Munmap(parent))

	child := load("id of the child.")
	check(ApplyChanges(&saved, os.Getpid(), path))
	if got := string(child[id:id+25]) + string(child[far:far+8]); got != "id of the child.beside itfar away" {
		t.Errorf("the child has %q", got)
	}
	check(unix.Munmap(child))
}
