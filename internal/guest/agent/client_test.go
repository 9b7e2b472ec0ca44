package agent

import (
	"errors"
	"io"
	"net"
	"slices"
	"strings"
	"testing"
	"time"
)

// A real agent cannot be made to send these.
func TestClientDropsAGuestThatBreaksTheProtocol(t *testing.T) {
	for want, sent := range map[string][]byte{
		"over the limit":     {byte(KindStdout), 0xff, 0xff, 0xff, 0xff},
		"frame of kind 99":   AppendFrame(nil, 99, nil),
		"malformed exit":     AppendFrame(nil, KindExit, []byte(`{"Status": 300}`)),
		"replied to nothing": AppendFrame(AppendFrame(nil, KindReply, nil), KindReply, nil),
	} {
		host, guest := net.Pipe()
		go func() {
			defer guest.Close()
			_, _, _ = ReadFrame(guest)
			_, _ = guest.Write(sent)
		}()
		client, err := Attach(host, "token", io.Discard, io.Discard)
		if err != nil {
			t.Fatal(err)
		}
		<-client.Done()
		if _, err := client.Result(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

// A real guest is late only on a crowded host.
func TestATimeThatIsReadLateIsSentAgain(t *testing.T) {
	host, guest := net.Pipe()
	asked := make(chan []Kind)
	go func() {
		var kinds []Kind
		for kind, _, err := ReadFrame(guest); err == nil; kind, _, err = ReadFrame(guest) {
			kinds = append(kinds, kind)
			if kind != KindHello {
				time.Sleep(staleAfter + time.Millisecond)
				_ = WriteFrame(guest, KindReply, nil)
			}
		}
		asked <- kinds
	}()
	client, err := Attach(host, "token", io.Discard, io.Discard)
	if err != nil {
		t.Fatal(err)
	}
	_, err = client.Refresh(t.Context(), ReseedNone)
	err = errors.Join(err, client.SetClock(t.Context()))
	client.Close()
	if kinds := <-asked; err != nil || !slices.Equal(kinds, []Kind{KindHello, KindRefresh, KindClock, KindClock, KindClock}) {
		t.Errorf("the guest was sent %v, and the error is %v", kinds, err)
	}
}
