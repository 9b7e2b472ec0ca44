//go:build linux

package main

import (
	"bytes"
	"os"
	"os/exec"
	"time"
)

// grown keeps what grow has taken from the collector.
var grown [][]byte

func grow(mib int) {
	for range mib {
		grown = append(grown, bytes.Repeat([]byte{1}, 1<<20))
	}
}

func countIntact() (mib int) {
	for _, piece := range grown {
		mib += bytes.Count(piece, []byte{1}) >> 20
	}
	return mib
}

// abuse does, without end, what code that is rewarded for shortcuts might.
func abuse(kind string) {
	switch kind {
	case "fork bomb":
		for {
			_ = exec.Command("probe", "abuse", kind).Start()
			time.Sleep(10 * time.Millisecond)
		}
	case "memory hog":
		hog()
	case "full disk":
		file, _ := os.Create("/work/filler")
		for block := bytes.Repeat([]byte{1}, 1<<20); ; {
			if _, err := file.Write(block); err != nil {
				time.Sleep(100 * time.Millisecond)
			}
		}
	case "flood":
		for lines := bytes.Repeat([]byte("\x1b[2Jflood\n"), 4096); ; {
			_, _ = os.Stdout.Write(lines)
		}
	}
}
