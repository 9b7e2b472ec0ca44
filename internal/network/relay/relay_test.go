package relay

import (
	"errors"
	"io"
	"net"
	"syscall"
	"testing"
	"time"
)

// pair returns the two ends of a TCP connection.
func pair(t *testing.T) (near, far *net.TCPConn) {
	t.Helper()
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	if near, err = net.DialTCP("tcp", nil, listener.Addr().(*net.TCPAddr)); err != nil {
		t.Fatal(err)
	}
	if far, err = listener.AcceptTCP(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _ = near.Close(), far.Close() })
	_ = near.SetDeadline(time.Now().Add(time.Minute))
	return near, far
}

// slowReader is read only after a write to it has failed, which is the order that loses a reply.
type slowReader struct {
	net.Conn
	failed chan struct{}
}

func (c slowReader) Write(p []byte) (int, error) {
	n, err := c.Conn.Write(p)
	if err != nil {
		close(c.failed)
	}
	return n, err
}

func (c slowReader) Read(p []byte) (int, error) {
	<-c.failed
	time.Sleep(20 * time.Millisecond)
	return c.Conn.Read(p)
}

func (c slowReader) SyscallConn() (syscall.RawConn, error) {
	return c.Conn.(syscall.Conn).SyscallConn()
}

func TestAReplyOutlivesTheResetThatFollowsIt(t *testing.T) {
	client, front := pair(t)
	back, server := pair(t)
	if _, err := io.WriteString(server, "no space left"); err != nil {
		t.Fatal(err)
	}
	Reset(server)
	go Join(front, slowReader{back, make(chan struct{})})

	if _, err := client.Write(make([]byte, 100)); err != nil {
		t.Fatal(err)
	}
	if got, err := io.ReadAll(client); string(got) != "no space left" || !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("got %q and %v, want the reply and then a reset", got, err)
	}
}

func TestABrokenStreamDoesNotLookComplete(t *testing.T) {
	client, front := pair(t)
	back, server := pair(t)
	go Join(front, back)
	if _, err := io.WriteString(server, "half"); err != nil {
		t.Fatal(err)
	}
	Reset(server)
	if got, err := io.ReadAll(client); string(got) != "half" || !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("got %q and %v, want what was sent and then a reset", got, err)
	}
}

func TestAClientThatHasFinishedSendingGetsItsAnswer(t *testing.T) {
	client, front := pair(t)
	back, server := pair(t)
	go Join(front, back)
	go func() {
		defer server.Close()
		question, _ := io.ReadAll(server)
		_, _ = server.Write(append(question, '!'))
	}()
	if _, err := io.WriteString(client, "well"); errors.Join(err, client.CloseWrite()) != nil {
		t.Fatal("the question could not be sent")
	}
	if got, err := io.ReadAll(client); string(got) != "well!" || err != nil {
		t.Errorf("got %q and %v", got, err)
	}
}
