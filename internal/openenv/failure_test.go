package openenv

import "testing"

func TestAnErrorKeepsItsReasonWhereverThatStands(t *testing.T) {
	for reply, want := range map[string]string{
		`{"type":"error","data":{"message":"why","code":"C"}}`:    "why (C)",
		`{"type":"error","code":"no_such_move","message":"why"}`:  "why (no_such_move)",
		`{"type":"error","data":"why"}`:                           "why",
		`{"type":"error","data":null,"error":"why"}`:              "why",
		`{"type":"error","error":{"message":"why","code":400}}`:   "why (400)",
		`{"type":"error","data":{"detail":"why","reward":NaN}}`:   "why",
		`{"type":"error","data":{"message":"","code":"C"}}`:       `{"type":"error","data":{"message":"","code":"C"}} (C)`,
		`{"type":"error","data":{"problems":["first","second"]}}`: `{"type":"error","data":{"problems":["first","second"]}}`,
	} {
		if got := ParseError([]byte(reply)).Error(); got != want {
			t.Errorf("%s gave %q, want %q", reply, got, want)
		}
	}
	if err := ExecutionError([]byte(`{"type":"error","code":"EXECUTION_ERROR","message":"why"}`)); err == nil {
		t.Error("an error with no data was not seen")
	}
}
