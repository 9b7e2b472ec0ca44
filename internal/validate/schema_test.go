package validate

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/openenvvm/openenvvm/internal/openenv/player"
	"github.com/openenvvm/openenvvm/internal/text/report"
)

func TestAnObservationFailsOnlyForItsOwnFault(t *testing.T) {
	turns := player.Transcript{{Reply: player.Object{"observation": player.Object{"score": 1.5}}}}
	for _, c := range []struct {
		schema string
		want   report.Status
		phrase string
	}{
		{`{"properties":{"score":{"$ref":"#/$defs/N"}},"$defs":{"N":{"anyOf":[{"type":"number"},{"type":"null"}]}}}`, report.Pass, ""},
		{`{"$schema":"http://json-schema.org/draft-04/schema#","required":["score"]}`, report.Pass, ""},
		{`{"$schema":"https://json-schema.org/draft/2019-09/schema","required":["lives"]}`, report.Fail, "lives"},
		{`{"properties":{"score":{"type":"string"}}}`, report.Fail, "score"},
		{`{"properties":{"score":{"type":"float"}}}`, report.Warn, "float"},
		{`{"properties":{"score":{"$ref":"file:///etc/passwd"}}}`, report.Warn, "cannot be used"},
		{`{"required":"score"}`, report.Warn, "cannot be used"},
		{`{"$ref":"#"}`, report.Fail, "cycle"},
	} {
		var document player.Object
		if err := json.Unmarshal([]byte(c.schema), &document); err != nil {
			t.Fatal(err)
		}
		if got := checkObservations(document, turns); got.Status != c.want || !strings.Contains(got.Message, c.phrase) {
			t.Errorf("%s: got %+v", c.schema, got)
		}
	}
}
