package openenv

import (
	"bytes"
	"encoding/json"
	"testing"
)

func FuzzMessages(f *testing.F) {
	for _, text := range []string{`{"type":"mcp","data":{"id":[1],"params":{"session_id":"a"}}}`, `{"params":{"session_id":"a"},"id":"\""}`, `{"data":{"done":true,"reward":NaN}}`, `{"params":null}`} {
		f.Add([]byte(text))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		_, _ = EndsEpisode(text), ExecutionError(text)
		if reply := ParseRequest(text).Call.Failure(RPCInternal, string(text), nil); !json.Valid(reply) {
			t.Errorf("the reply is %q", reply)
		}
		if json.Valid(text) && (!json.Valid(WithSessionID(text, "b")) || !bytes.Equal(QuoteNonFinite(text), text)) {
			t.Error("valid JSON was spoilt")
		}
	})
}
