//go:build linux

package e2b

import (
	"context"
	"errors"
	"testing"
)

func TestARepeatedCreateStopsWaitingWhenItsClientGoes(t *testing.T) {
	var s Server
	done, err := s.takeTurn(t.Context(), "once")
	check(t, err)
	defer done()
	gone, leave := context.WithCancel(t.Context())
	leave()
	if _, err := s.takeTurn(gone, "once"); !errors.Is(err, context.Canceled) {
		t.Errorf("the second request got %v", err)
	}
}
