//go:build linux

package e2b

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/openenvvm/openenvvm/internal/gateway/e2b/template"
	"github.com/openenvvm/openenvvm/internal/guest/agent"
	"github.com/openenvvm/openenvvm/internal/pool/session"
)

const defaultTimeout = 5 * time.Minute

// notes is the state that makes a session a sandbox. Later releases read it, so do not rename its fields. It is never changed in place.
type notes struct {
	Template string
	template.Defaults
	VCPUs, MemoryMiB, DiskMiB int
	AccessToken, TrafficToken string
	IdempotencyKey            string
	Network                   network

	Started, Ends time.Time
	// Paused is set if the client paused the sandbox. One that the pool paused by itself still counts as running.
	Paused, AutoPause, AutoResume bool
	// Delivered has, for each process whose stream a restart ended, how much of its two outputs the client got.
	Delivered map[int][2]int64
}

func notesOf(terms session.Terms) (n *notes, isSandbox bool) {
	return n, json.Unmarshal(terms.Notes, &n) == nil && n != nil
}

func (n *notes) isDue() bool { return !time.Now().Before(n.Ends) }

func (n *notes) isPaused() bool { return n.Paused || n.AutoPause && n.isDue() }

func (n *notes) isOver() bool { return !n.isPaused() && n.isDue() }

func fromNow(timeout time.Duration) time.Time {
	return time.Now().Add(timeout).UTC().Truncate(time.Millisecond)
}

// randomLength is the length of a session's ID before the dot that it has in a cluster.
const randomLength = 26

// sandboxID replaces the dot in a session's ID, so that PORT-ID is one DNS label, which a wildcard certificate covers.
func sandboxID(sessionID string) string { return strings.Replace(sessionID, ".", "-", 1) }

func sessionID(sandboxID string) string {
	if len(sandboxID) > randomLength && sandboxID[randomLength] == '-' {
		return sandboxID[:randomLength] + "." + sandboxID[randomLength+1:]
	}
	return sandboxID
}

// sandbox is a session as E2B's API sees it. It is safe for concurrent use.
type sandbox struct {
	session *session.Session
	notes   atomic.Pointer[notes]
	metrics metrics

	// changing is held while the notes change, and during a pause or a resume. It guards the fields below.
	changing sync.Mutex
	timer    *time.Timer
	// unkeep, if not nil, releases the hold that stops the session from expiring when idle.
	unkeep func()
}

// track returns a session's sandbox, creating it if needed.
func (s *Server) track(owned *session.Session, n *notes) *sandbox {
	b := &sandbox{session: owned}
	b.notes.Store(n)
	if known, isKnown := s.sandboxes.LoadOrStore(owned, b); isKnown {
		return known.(*sandbox)
	}
	b.changing.Lock()
	defer b.changing.Unlock()
	b.schedule()
	context.AfterFunc(owned.Life(), func() {
		s.sandboxes.Delete(owned)
		b.changing.Lock()
		defer b.changing.Unlock()
		b.schedule()
	})
	return b
}

// adopt turns a newly started session into a sandbox, with new access tokens.
func (s *Server) adopt(started *session.Session, n notes, timeout time.Duration) (*sandbox, error) {
	info := started.Info()
	n.VCPUs, n.MemoryMiB, n.DiskMiB = info.VCPUs, int(info.GuestBytes>>20), int(info.DiskBytes>>20)
	n.AccessToken, n.TrafficToken, n.Started, n.Ends = rand.Text(), rand.Text(), fromNow(0), fromNow(timeout)
	b := s.track(started, &n)
	return b, b.change(func(*notes) {})
}

// notFound returns the error whose words tell a client that a sandbox is not running.
func notFound(id string, why any) error {
	return refuse(http.StatusNotFound, "the sandbox %.100q was not found: %v", id, why)
}

// find returns a sandbox, even one whose VM is lost.
func (s *Server) find(w http.ResponseWriter, r *http.Request, id string) (*sandbox, error) {
	found, err := s.entrance.Find(w, r, sessionID(id))
	if errors.Is(err, session.ErrEnded) || errors.As(err, new(*session.LostError)) {
		return nil, notFound(id, err)
	} else if err != nil {
		return nil, err
	} else if b, isKnown := s.sandboxes.Load(found); isKnown {
		return b.(*sandbox), nil
	} else if n, isSandbox := notesOf(found.Terms()); isSandbox {
		return s.track(found, n), nil
	}
	return nil, notFound(id, "that session was not made through E2B's API")
}

func (b *sandbox) id() string { return sandboxID(b.session.ID) }

// check refuses a sandbox that is neither running nor paused.
func (b *sandbox) check() error {
	if b.notes.Load().isOver() {
		return notFound(b.id(), "its time-out has passed")
	} else if _, err := b.session.VM(); errors.Is(err, session.ErrEnded) || errors.As(err, new(*session.LostError)) {
		return notFound(b.id(), err)
	}
	return nil
}

func (b *sandbox) change(edit func(*notes)) error {
	b.changing.Lock()
	defer b.changing.Unlock()
	return b.changeLocked(edit)
}

// changeLocked edits and stores the notes. It sets the time-out as the session's lifetime,
// so that later pools enforce it too. The caller holds changing.
func (b *sandbox) changeLocked(edit func(*notes)) error {
	n := *b.notes.Load()
	edit(&n)
	b.notes.Store(&n)
	b.schedule()
	var expires *time.Time
	if !n.Paused && !n.AutoPause {
		expires = &n.Ends
	}
	text, _ := json.Marshal(n) // plain data cannot fail
	return b.session.SetNotes(text, expires)
}

// schedule stops a running sandbox from expiring when idle, and with AutoPause sets a timer to pause it at its time-out.
func (b *sandbox) schedule() {
	n := b.notes.Load()
	isRunning := !n.Paused && b.session.Life().Err() == nil
	if b.timer != nil {
		b.timer.Stop()
	}
	if isRunning && n.AutoPause {
		b.timer = time.AfterFunc(max(time.Until(n.Ends), time.Millisecond), b.pauseIfDue)
	}
	if isRunning && b.unkeep == nil {
		b.unkeep = b.session.Keep()
	} else if !isRunning && b.unkeep != nil {
		b.unkeep()
		b.unkeep = nil
	}
}

// pauseIfDue pauses a sandbox whose time-out has passed. If the session cannot be saved, it is
// left to the idle time-out, and its client can resume it until then.
func (b *sandbox) pauseIfDue() {
	b.changing.Lock()
	defer b.changing.Unlock()
	if n := b.notes.Load(); n.Paused || !n.isDue() {
		b.schedule()
	} else if b.changeLocked(func(n *notes) { n.Paused = true }) == nil {
		_ = b.session.Pause(context.Background()) // the session has logged it
	}
}

var errPaused = refuse(http.StatusConflict, "the sandbox is paused; connect to it first")

// pause pauses the sandbox. It marks the notes first, or a request in between would resume the session.
func (b *sandbox) pause(ctx context.Context) error {
	b.changing.Lock()
	defer b.changing.Unlock()
	if b.notes.Load().isPaused() {
		return errPaused
	}
	err := b.changeLocked(func(n *notes) { n.Paused = true })
	if err == nil {
		err = b.session.Pause(ctx)
	}
	if err != nil {
		_ = b.changeLocked(func(n *notes) { n.Paused = false }) // the first error says more
	}
	return err
}

// connect resumes the sandbox if it is paused, and otherwise only extends its time-out.
func (b *sandbox) connect(ctx context.Context, timeout time.Duration) (resumed bool, err error) {
	b.changing.Lock()
	defer b.changing.Unlock()
	if resumed = b.notes.Load().isPaused(); resumed {
		if err := b.session.Wake(ctx); err != nil {
			return false, err
		}
	}
	return resumed, b.changeLocked(func(n *notes) {
		if ends := fromNow(timeout); resumed || ends.After(n.Ends) {
			n.Paused, n.Ends = false, ends
		}
	})
}

// run runs a task in the guest, unless the sandbox is paused.
func (b *sandbox) run(ctx context.Context, task agent.Task, kind session.TaskKind, streams agent.Streams) (agent.Exit, error) {
	if b.notes.Load().isPaused() {
		return agent.Exit{}, session.ErrInterrupted // the task would resume it
	}
	return b.session.RunTask(ctx, task, kind, streams)
}

const (
	// answerPatience is the time limit for a task that should not block.
	answerPatience = 2 * time.Minute
	// maxReplies limits the total size of a guest's replies to one task.
	maxReplies = 32 << 20
)

var errNoAnswer = errors.New("the guest has not answered; kill the sandbox if it has hung")

// ask runs a task that a healthy guest answers at once, and returns its replies.
func ask[T any](ctx context.Context, b *sandbox, task agent.Task) ([]T, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, answerPatience, errNoAnswer)
	defer cancel()
	return collect[T](ctx, b, task, agent.Streams{})
}

func collect[T any](ctx context.Context, b *sandbox, task agent.Task, streams agent.Streams) (replies []T, err error) {
	const leastCost = 256 // the memory that even an empty reply takes
	room, add := maxReplies, agent.Decoded(func(reply T) error { replies = append(replies, reply); return nil })
	streams.Reply = func(payload []byte) error {
		if room -= max(len(payload), leastCost); room < 0 {
			return badRequest("the answer is over the limit of %d MiB; ask for less at once", maxReplies>>20)
		}
		return add(payload)
	}
	_, err = b.run(ctx, task, session.Awaited, streams)
	return replies, err
}
