package relay

import (
	"errors"
	"io"
	"sync/atomic"
	"syscall"
	"testing"
)

func TestAResetThatAWriteMetIsNotPassedOnAsAnEnd(t *testing.T) {
	client, front := pair(t)
	back, server := pair(t)
	if _, err := io.WriteString(server, "half"); err != nil {
		t.Fatal(err)
	}
	Reset(server)
	// The other direction has met the reset, and has not yet said so.
	for err := error(nil); err == nil; {
		_, err = io.WriteString(back, "more")
	}
	pass(front, back, &atomic.Bool{})
	Reset(front)
	if got, err := io.ReadAll(client); string(got) != "half" || !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("got %q and %v, want what was sent and then a reset", got, err)
	}
}
