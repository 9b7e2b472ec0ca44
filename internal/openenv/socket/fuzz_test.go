//go:build linux

package socket

import (
	"io"
	"net"
	"testing"
)

// silent is a connection that has ended.
type silent struct{ net.Conn }

func (silent) Read([]byte) (int, error)    { return 0, io.EOF }
func (silent) Write(p []byte) (int, error) { return len(p), nil }

func FuzzFramesFromAGuest(f *testing.F) {
	for _, frames := range []string{"\x81\x02hi", "\x01\x01a\x89\x01p\x80\x01b", "\x88\x01\x03", "\x82\x7f\x7f\xff\xff\xff\xff\xff\xff\xff", "\x89\x7e\xff\xff"} {
		f.Add([]byte(frames))
	}
	f.Fuzz(func(t *testing.T, frames []byte) {
		c, total := Resume(silent{}, frames), 0
		for {
			m, _, err := c.readFrames()
			total += len(m.Data)
			if total > len(frames) {
				t.Fatalf("%d bytes came out of %d", total, len(frames))
			} else if err != nil {
				return
			}
		}
	})
}
