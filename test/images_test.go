//go:build linux

package test

import (
	"archive/tar"
	"encoding/base64"
	"errors"
	"flag"
	"fmt"
	"io"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/crane"
	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/openenvvm/openenvvm/internal/convert/images"
	"github.com/openenvvm/openenvvm/internal/convert/images/imagestest"
	"github.com/openenvvm/openenvvm/internal/store/snapshot"
)

var manyImages = flag.Int("images", 80, "how many images go through a small cache")

// shellLayer returns a layer with bash and its usual tools. It is needVMM too.
func shellLayer(t testing.TB) v1.Layer {
	pkg := shellOnly.path(t)
	made := madeOutside(t, func(dir string) { saveImage(t, pkg, dir+"/image.tar") })
	needVMM(t)
	image, err := crane.Load(made + "/image.tar")
	check(t, err)
	return imagestest.LayerOf(t, func(out *tar.Writer) error {
		layers, err := image.Layers()
		if err != nil {
			return err
		}
		return copyLayer(out, layers[0])
	})
}

func copyLayer(out *tar.Writer, layer v1.Layer) error {
	plain, err := layer.Uncompressed()
	if err != nil {
		return err
	}
	defer plain.Close()
	for in := tar.NewReader(plain); err == nil; {
		var header *tar.Header
		if header, err = in.Next(); errors.Is(err, io.EOF) {
			return nil
		} else if err == nil && out.WriteHeader(header) == nil { // the next call repeats any error
			_, err = io.Copy(out, in)
		}
	}
	return err
}

// defaultStandby is that of --size.
const defaultStandby = 8

// imagePool describes a pool that has no package and no engine.
func imagePool(t testing.TB, cache, pattern string, args ...string) *process {
	args = append([]string{"--kernel", shellOnly.location(), "--memory", "256"}, args...)
	return vmCommand(t, "pool", "--images="+pattern, args...).withOwnCache(cache).withEnv(noEngine, "DOCKER_CONFIG="+cache+"/docker")
}

type imageSession struct {
	ID, State, Image, Digest string
	Progress                 images.Progress
}

func ofImage(ref string) string { return fmt.Sprintf(`{"image": %q}`, ref) }

// beginSession returns the status and the body of the answer, or else why there was none.
func (p poolProcess) beginSession(ref string) <-chan string {
	answer := make(chan string, 1)
	go func() {
		response, err := http.Post(p.base+"/_vm/sessions", "application/json", strings.NewReader(ofImage(ref)))
		if err != nil {
			answer <- err.Error()
			return
		}
		defer response.Body.Close()
		body, _ := io.ReadAll(response.Body)
		answer <- fmt.Sprintf("%d %s", response.StatusCode, body)
	}()
	return answer
}

func (p poolProcess) awaitPreparing(count int, leastBytes int64) (listed []imageSession) {
	eventually(p.t, "sessions to be preparing", func() bool {
		listed = get[struct{ Sessions []imageSession }](p.t, p.base+"/_vm/sessions").Sessions
		listed = slices.DeleteFunc(listed, func(s imageSession) bool { return s.State != "preparing" || s.Progress.DoneBytes < leastBytes })
		return len(listed) == count
	})
	return listed
}

func TestAPoolStartsFromAnImageAtItsFirstUse(t *testing.T) {
	t.Parallel()
	shell, r, o := shellLayer(t), imagestest.NewRegistry(t), newOperator(t)
	layer := func(files map[string]string) v1.Layer { return imagestest.Layer(t, files) }
	login := base64.StdEncoding.EncodeToString([]byte("me:the secret"))
	check(t, os.CopyFS(o.cache+"/docker", os.DirFS(writeTree(t, map[string]string{"config.json": fmt.Sprintf(`{"auths": {%q: {"auth": %q}}}`, r.Host, login)}))))
	misbehave := func(fault imagestest.Fault) {
		r.SetFault(func(w http.ResponseWriter, request *http.Request, registry http.Handler) {
			if request.Header.Get("Authorization") != "Basic "+login {
				w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
				w.WriteHeader(http.StatusUnauthorized)
				return
			}
			fault(w, request, registry)
		})
	}
	behave := func(w http.ResponseWriter, request *http.Request, registry http.Handler) {
		registry.ServeHTTP(w, request)
	}
	misbehave(behave)
	start := func() poolProcess { return serving(imagePool(t, o.cache, r.Host+"/org/*", "--max", "4", "-n", "0")) }
	p := start()

	// Each layer here is a disk of its own, until there are too many.
	lower := imagestest.LayerOf(t, func(out *tar.Writer) error {
		return errors.Join(out.WriteHeader(&tar.Header{Name: "owned/", Mode: 0o750, Uid: 7}), out.WriteHeader(&tar.Header{Name: "emptied/sub/old"}), out.WriteHeader(&tar.Header{Name: "removed"}))
	})
	upper := imagestest.LayerOf(t, func(out *tar.Writer) error {
		return errors.Join(
			out.WriteHeader(&tar.Header{Name: "owned/new"}), out.WriteHeader(&tar.Header{Name: "emptied/sub/new"}), out.WriteHeader(&tar.Header{Name: "emptied/.wh..wh..opq"}),
			out.WriteHeader(&tar.Header{Name: ".wh.removed"}), out.WriteHeader(&tar.Header{Name: "fresh/.wh.nothing"}), out.WriteHeader(&tar.Header{Name: "linked", Typeflag: tar.TypeLink, Linkname: "last"}),
		)
	})
	few := []v1.Layer{shell, lower, layer(map[string]string{"last": "below"}), upper}
	many := slices.Clone(few)
	for i := range 20 {
		many = append(many, layer(map[string]string{"last": fmt.Sprint(i), fmt.Sprint("own/", i): ""}))
	}
	const look = `stat -c %a:%u /owned; ls -A /emptied/sub /fresh | xargs; test -e /removed || cat /linked; echo " $FROM $(cat /last) $(ls /own 2>/dev/null | wc -l)"`
	var kept session
	for i, c := range []struct {
		layers []v1.Layer
		want   string
	}{{few, "below 0"}, {many, "19 20"}} {
		kept = p.createWith(ofImage(r.Push(fmt.Sprint("org/stack:", i), c.layers...)))
		if got, want := p.sh(kept.ID, look), "750:7\n/emptied/sub: new /fresh:\nbelow the image "+c.want+"\n"; got != want {
			t.Errorf("an image of %d layers shows %q, want %q", len(c.layers), got, want)
		}
	}
	seen := p.sh(kept.ID, "echo work >/note; env; cat /proc/cmdline") + wantStatus(t, http.StatusOK, http.MethodGet, p.base+"/_vm/sessions", "")
	if wantPhrases(t, seen, `"digest":"sha256:`); strings.Contains(seen+p.output(), login) || strings.Contains(seen+p.output(), "the secret") {
		t.Errorf("the login shows in %s", seen)
	}
	saved := call[struct{ ID string }](t, http.MethodPost, p.base+"/_vm/sessions/"+kept.ID+"/checkpoints", "")

	wantPhrases(t, wantStatus(t, http.StatusForbidden, http.MethodPost, p.base+"/_vm/sessions", ofImage(r.Host+"/other/stack:0")), "--images")
	wantPhrases(t, wantStatus(t, http.StatusBadRequest, http.MethodPost, p.base+"/_vm/sessions", ofImage(r.Host+"/org/../other/stack:0")), "no reference")
	wantPhrases(t, wantStatus(t, http.StatusNotFound, http.MethodPost, p.base+"/_vm/sessions", ofImage(r.Host+"/org/stack:9")), "MANIFEST_UNKNOWN")
	if r.Requests("/other/") > 0 {
		t.Error("the registry was asked for an image that is not allowed")
	}

	// The pool is killed while it writes a layer.
	slow := layer(map[string]string{"large": imagestest.Noise(4 << 20), "last": "slow"})
	ref := r.Push("org/slow", shell, slow)
	misbehave(func(w http.ResponseWriter, request *http.Request, registry http.Handler) {
		if imagestest.IsFetchOf(request, slow) {
			w = imagestest.After(w, 3<<20, func() { <-request.Context().Done() })
		}
		registry.ServeHTTP(w, request)
	})
	shellSize, _ := shell.Size()
	for range 3 {
		p.beginSession(ref)
	}
	waiting := p.awaitPreparing(3, shellSize+3<<20)
	wantPhrases(t, o.says("ps"), "preparing")
	if p.status().Sessions != 2 || waiting[0].Image != ref+":latest" || r.Requests("GET", imagestest.DigestOf(slow)) != 1 || len(cached(o.cache, "snapshots/draft-*")) != 1 {
		t.Errorf("the pool has %+v, and %+v", p.status(), waiting)
	}
	p.signal(syscall.SIGKILL)
	p.wait()
	var requests atomic.Int64
	misbehave(func(w http.ResponseWriter, request *http.Request, registry http.Handler) {
		if !imagestest.IsFetchOf(request, slow) {
			registry.ServeHTTP(w, request)
		} else if requests.Add(1) == 2 {
			w.Header().Set("Retry-After", "1")
			w.WriteHeader(http.StatusTooManyRequests)
		} else {
			registry.ServeHTTP(imagestest.After(w, 3<<20, func() {}), request)
		}
	})
	p = start()
	if left := slices.Concat(cached(o.cache, "snapshots/draft-*"), cached(o.cache, "snapshots/*.lock"), cached(o.cache, "vms/*/image-*")); len(left) > 0 {
		t.Errorf("the kill left %v", left)
	}
	wantPhrases(t, python(t, "testdata/image_client.py", p.base, ref, r.Host+"/org/none"), "slow 4194304", "all held")
	if fetched := r.Requests("GET", imagestest.DigestOf(shell)); fetched != 1 || requests.Load() != 3 {
		t.Errorf("the base was fetched %d times, and the rest took %d requests", fetched, requests.Load())
	}

	// A checkpoint needs neither the cache's copy of its image nor the registry.
	o.says("cache", "prune")
	if left := o.says("cache", "ls"); strings.Contains(left, "layers  "+r.Host+"/org/stack:1") {
		t.Errorf("the cache still has %s", left)
	}
	r.SetFault(func(w http.ResponseWriter, _ *http.Request, _ http.Handler) { w.WriteHeader(http.StatusGone) })
	wantPhrases(t, p.sh(p.createWith(fmt.Sprintf(`{"checkpoint": %q}`, saved.ID)).ID, "cat /note /last"), "work\n19")

	misbehave(behave)
	pytest(t, "harbor", []string{"OPENENVVM_URL=" + p.base, "OPENENVVM_TEST_IMAGE=" + ref}, "test_images.py")
}

func TestManyImagesPassThroughASmallCache(t *testing.T) {
	t.Parallel()
	needTime(t)
	const atOnce, ownBytes = 16, 256 << 10
	shell, r, o := shellLayer(t), imagestest.NewRegistry(t), newOperator(t)
	var bases []v1.Layer
	for i := range 3 {
		bases = append(bases, imagestest.LayerOf(t, func(out *tar.Writer) error {
			return errors.Join(out.WriteHeader(&tar.Header{Name: fmt.Sprint("base/", i)}), copyLayer(out, shell))
		}))
	}
	refs := make([]string, max(*manyImages / *slowdown, 15))
	for i := range refs {
		refs[i] = r.Push(fmt.Sprint("task:", i), bases[i%3], imagestest.Layer(t, map[string]string{"own": fmt.Sprintln(i), "filler": imagestest.Noise(ownBytes)}))
	}
	cacheBytes := func() (total int64) {
		for _, e := range saysJSON[[]snapshot.Entry](o, "cache", "ls") {
			total += e.Bytes
		}
		return total
	}
	play := func(p poolProcess) {
		var next atomic.Int64
		var players sync.WaitGroup
		for range atOnce {
			players.Go(func() {
				for i := int(next.Add(1)) - 1; i < len(refs); i = int(next.Add(1)) - 1 {
					s := p.createWith(ofImage(refs[i]))
					if got := p.sh(s.ID, `read own </own; echo /base/* $own`); got != fmt.Sprintf("/base/%d %d\n", i%3, i) {
						t.Errorf("%s has %q", refs[i], got)
					}
					p.delete(s.ID)
				}
			})
		}
		players.Wait()
	}

	// A first pool shows how much room the snapshot, the bases and a fifth of the images take.
	p := serving(imagePool(t, o.cache, r.Host+"/*", "-n", "0"))
	prepared := call[struct{ Images []struct{ Detail string } }](t, http.MethodPost, p.base+"/_vm/packages", fmt.Sprintf(`{"images": ["%s"]}`, strings.Join(refs[:len(refs)/5], `","`)))
	for _, image := range prepared.Images {
		if image.Detail != "" {
			t.Fatal(image.Detail)
		}
	}
	limit := cacheBytes()
	p.signal(syscall.SIGTERM)
	p.wait()
	o.says("cache", "prune")

	p = serving(imagePool(t, o.cache, r.Host+"/*").withEnv(fmt.Sprint("OPENENVVM_CACHE_LIMIT=", limit)))
	holds := func() (descriptors, goroutines, heap float64) {
		return p.metric("process_open_fds"), p.metric("go_goroutines"), p.metric("go_memstats_next_gc_bytes") / 2
	}
	p.settle(defaultStandby)
	vmms := len(p.children())
	descriptors, goroutines, firstHeap := holds()
	resident := p.memoryKiB("RssAnon")
	play(p)
	eventually(t, "the pool to close its images", func() bool { return len(cached(o.cache, "vms/*/image-*")) == 0 && len(p.children()) <= vmms })
	p.settle(defaultStandby)
	eventually(t, "the descriptors and goroutines to be returned", func() bool { d, g, _ := holds(); return d <= descriptors && g <= goroutines })
	// Spare buffers go only after two collections. Reading the metrics hastens those, and Go forces one every two minutes.
	within(t, max(patience(), 6*time.Minute), "the memory to be returned", func() bool { holds(); return p.memoryKiB("RssAnon")-resident <= 16<<10 })
	d, g, heap := holds()
	t.Logf("%d images through %d MiB. Before and after: %v and %v descriptors; %v and %v goroutines; %.1f and %.1f MiB of heap; %d and %d MiB resident",
		len(refs), limit>>20, descriptors, d, goroutines, g, firstHeap/(1<<20), heap/(1<<20), resident>>10, p.memoryKiB("RssAnon")>>10)
	eventually(t, "the cache to fit its limit", func() bool { return cacheBytes() <= limit })
	for _, base := range bases {
		if fetched := r.Requests("GET", imagestest.DigestOf(base)); fetched != 2 {
			t.Errorf("two pools fetched a base %d times", fetched)
		}
	}
}
