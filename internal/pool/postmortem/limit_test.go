//go:build linux

package postmortem

import (
	"fmt"
	"slices"
	"testing"
)

func TestIllegalMovesPushOutNeitherACrashNorARareException(t *testing.T) {
	var kept []Episode
	add := func(id, cause string, exception bool) {
		kept = append(kept, Episode{ID: id, Cause: cause, Exception: exception})
		surplus := overLimit(kept, 2)
		kept = slices.DeleteFunc(kept, func(e Episode) bool {
			return slices.ContainsFunc(surplus, func(removed Episode) bool { return removed.ID == e.ID })
		})
	}
	for i := range 3 {
		add(fmt.Sprint("crash", i), "the server exited with status 1", false)
	}
	add("bug", "step raised an exception: division by zero", true)
	for i := range 9 {
		add(fmt.Sprint("illegal", i), fmt.Sprintf("step raised an exception: cell %d is not among the legal moves %v", i, make([]int, i)), true)
	}
	var ids []string
	for _, e := range kept {
		ids = append(ids, e.ID)
	}
	if want := []string{"crash1", "crash2", "bug", "illegal8"}; !slices.Equal(ids, want) {
		t.Errorf("kept %q, want %q", ids, want)
	}
}
