//go:build linux

package test

import (
	"context"
	"encoding/json"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/coder/websocket"
	"github.com/coder/websocket/wsjson"
	"golang.org/x/sys/unix"
)

// observation is what the probe says of itself.
type observation struct {
	Boot, Random, Note, Pad  string
	Resets, Steps, Processes int
	Intact                   int
	Time                     time.Time
}

func bounded(t testing.TB) context.Context { return boundedBy(t, patience()) }

func boundedBy(t testing.TB, limit time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	t.Cleanup(cancel)
	return ctx
}

// send makes a request. The header is names and values in turn.
func send(t testing.TB, method, url, body string, header ...string) (http.Response, string) {
	t.Helper()
	request, err := http.NewRequestWithContext(bounded(t), method, url, strings.NewReader(body))
	check(t, err)
	request.Close = true
	for i := 0; i < len(header); i += 2 {
		request.Header.Add(header[i], header[i+1])
	}
	if host := request.Header.Get("Host"); host != "" {
		request.Host = host
	}
	response, err := http.DefaultClient.Do(request)
	check(t, err)
	defer response.Body.Close()
	reply, err := io.ReadAll(response.Body)
	check(t, err)
	return *response, string(reply)
}

// call makes a request that must succeed, and decodes its answer.
func call[T any](t testing.TB, method, url, body string, header ...string) (answer T) {
	t.Helper()
	response, reply := send(t, method, url, body, header...)
	if response.StatusCode/100 != 2 {
		t.Fatalf("%s %s: status %d: %s", method, url, response.StatusCode, reply)
	}
	check(t, json.Unmarshal([]byte(reply), &answer))
	return answer
}

func get[T any](t testing.TB, url string) T {
	t.Helper()
	return call[T](t, http.MethodGet, url, "")
}

// socket is a WebSocket to a server.
type socket struct {
	t testing.TB
	*websocket.Conn
	tcp *net.TCPConn
	// id is the session that a pool gave it.
	id string
}

type reply struct {
	Type string
	Data struct {
		Observation   observation
		Code, Message string
		URI           string
		Header        http.Header
	}
}

// connect opens a socket. The header is names and values in turn.
func connect(t testing.TB, url string, header ...string) socket {
	t.Helper()
	s, options := socket{t: t}, &websocket.DialOptions{HTTPHeader: http.Header{}}
	for i := 0; i < len(header); i += 2 {
		options.HTTPHeader.Add(header[i], header[i+1])
	}
	ctx := httptrace.WithClientTrace(bounded(t), &httptrace.ClientTrace{
		GotConn: func(info httptrace.GotConnInfo) { s.tcp, _ = info.Conn.(*net.TCPConn) },
	})
	conn, response, err := websocket.Dial(ctx, url, options) //nolint:bodyclose // the library closes it
	check(t, err)
	conn.SetReadLimit(-1)
	t.Cleanup(func() { _ = conn.CloseNow() })
	s.Conn, s.id = conn, response.Header.Get("Openenvvm-Session")
	return s
}

// abort drops the connection as a crash would.
func (s socket) abort() {
	_ = s.tcp.SetLinger(0)
	_ = s.CloseNow()
}

// vanish drops the connection and sends nothing, as a power cut would.
func (s socket) vanish() {
	raw, err := s.tcp.SyscallConn()
	check(s.t, err)
	check(s.t, raw.Control(func(fd uintptr) {
		check(s.t, unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_QUICKACK, 1))
		check(s.t, unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_REPAIR, 1))
	}))
	_ = s.CloseNow()
}

func (s socket) write(message string) {
	s.t.Helper()
	check(s.t, s.Write(bounded(s.t), websocket.MessageText, []byte(message)))
}

func (s socket) read() (r reply) {
	s.t.Helper()
	check(s.t, wsjson.Read(bounded(s.t), s.Conn, &r))
	return r
}

func (s socket) exchange(message string) reply {
	s.t.Helper()
	s.write(message)
	return s.read()
}

func (s socket) observe(message string) observation {
	s.t.Helper()
	r := s.exchange(message)
	if r.Type != "observation" {
		s.t.Fatalf("%.100s got %+v", message, r)
	}
	return r.Data.Observation
}

func (s socket) reset() observation { s.t.Helper(); return s.observe(`{"type":"reset"}`) }

func (s socket) step(action string) observation {
	s.t.Helper()
	return s.observe(`{"type":"step","data":` + action + `}`)
}

// python runs a script with the stock openenv client at hand.
func python(t testing.TB, args ...string) string {
	t.Helper()
	interpreter := os.Getenv("OPENENVVM_TEST_PYTHON")
	if interpreter == "" {
		t.Fatal("OPENENVVM_TEST_PYTHON names no Python with the openenv package; run \"make test\"")
	}
	library, err := filepath.Abs("../python/src")
	check(t, err)
	cmd := exec.CommandContext(boundedBy(t, startPatience()), interpreter, args...)
	cmd.Env = append(os.Environ(), "PYTHONPATH="+library, "PYTHONDONTWRITEBYTECODE=1", "OPENENVVM_BINARY="+binary)
	output, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %v\n%s", args, err, output)
	}
	return string(output)
}

// wantRightTime allows for the time that the observation took to arrive.
func wantRightTime(t testing.TB, observe func() observation) {
	t.Helper()
	slack := time.Second * time.Duration(*slowdown)
	before, seen, after := time.Now(), observe().Time, time.Now()
	if seen.Before(before.Add(-slack)) || seen.After(after.Add(slack)) {
		t.Errorf("the guest's time is %v, between the host's %v and %v", seen, before, after)
	}
}
