//go:build linux && arm64host

package test

import (
	"fmt"
	"net/http"
	"strings"
	"syscall"
	"testing"
)

// This is one test, since each boot takes minutes on the emulated host of "make test-arm64".
func TestAnArm64GuestBootsRestoresAndForks(t *testing.T) {
	cache := t.TempDir()
	volumes := writeTree(t, map[string]string{"a/name": "first", "b/name": "second"})
	start := func() poolProcess {
		p := vmCommand(t, "pool", probe.path(t), "--size", "0", "--max", "3",
			"-v", volumes+"/a:/first", "-v", volumes+"/b:/second").withOwnCache(cache).start()
		return poolProcess{p, p.url()}
	}
	guestFile := func(url, path string) string { return get[string](t, url+"/file?path="+path) }
	const onDisk = "/file?path=/work/kept"

	booted := start()
	wantPhrases(t, booted.output(), booting)
	first := booted.connect()
	firstURL := booted.describe(first.id).URL
	if arch := guestFile(firstURL, "/proc/sys/kernel/arch"); arch != "aarch64\n" {
		t.Fatalf("the guest's CPU is %q", arch)
	}
	if a, b := guestFile(firstURL, "/first/name"), guestFile(firstURL, "/second/name"); a != "first" || b != "second" {
		t.Errorf("the volumes read %q and %q", a, b)
	}
	fresh := first.reset()
	first.step(`{"note":"first"}`)
	call[any](t, http.MethodPut, firstURL+onDisk, "first")
	check(t, first.CloseNow())
	booted.signal(syscall.SIGTERM)
	booted.wait()
	t.Log("booted")

	restored := start()
	parent := restored.connect()
	parentURL := restored.describe(parent.id).URL
	if strings.Contains(restored.output(), booting) {
		t.Error("the second pool booted again")
	}
	if seen := parent.reset(); seen.Boot != fresh.Boot || seen.Random == fresh.Random || seen.Resets != 1 || seen.Steps != 0 || seen.Note != "" {
		t.Errorf("after a first guest that began with %+v, the second began with %+v", fresh, seen)
	}
	wantPhrases(t, wantStatus(t, http.StatusTeapot, http.MethodGet, parentURL+onDisk, ""), "no such file")
	t.Log("restored")

	parent.step(`{"note":"parent","spawn":"1h"}`)
	call[any](t, http.MethodPut, parentURL+onDisk, "parent")
	children := restored.fork(parent.id, `{"count":2}`)
	if len(children) != 2 {
		t.Fatalf("the fork gave %+v", children)
	}
	family, randoms := []socket{parent}, map[string]bool{}
	urls := []string{parentURL}
	for _, child := range children {
		family, urls = append(family, connect(t, child.URL+"/ws")), append(urls, child.URL)
	}
	for i, s := range family {
		seen, file := s.step(`{}`), guestFile(urls[i], "/work/kept")
		if seen.Note != "parent" || file != "parent" || seen.Steps != 2 || seen.Processes != 2 || randoms[seen.Random] {
			t.Errorf("after the fork, guest %d saw %+v and the file %q", i, seen, file)
		}
		randoms[seen.Random] = true
		s.step(fmt.Sprintf(`{"note":"%d"}`, i))
		call[any](t, http.MethodPut, urls[i]+onDisk, fmt.Sprint(i))
	}
	for i, s := range family {
		if seen, file := s.step(`{}`), guestFile(urls[i], "/work/kept"); seen.Note != fmt.Sprint(i) || file != fmt.Sprint(i) || seen.Steps != 4 {
			t.Errorf("guest %d did not go its own way: it saw %+v and the file %q", i, seen, file)
		}
	}
}
