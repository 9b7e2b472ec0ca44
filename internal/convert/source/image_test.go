package source

import (
	"os"
	"testing"
)

func TestAPathAndATagMayBothHoldColons(t *testing.T) {
	t.Chdir(t.TempDir())
	if err := os.WriteFile("my:env.tar.gz", nil, 0o600); err != nil {
		t.Fatal(err)
	}
	for text, tag := range map[string]string{"docker-archive:my:env.tar.gz": "", "docker-archive:my:env.tar.gz:host:5000/env:1": "host:5000/env:1"} {
		if got, err := Parse(text); err != nil || got != (Source{Kind: Archive, Location: "my:env.tar.gz", Revision: tag}) || got.String() != text {
			t.Errorf("%s gave %+v and %v", text, got, err)
		}
	}
	for _, text := range []string{"oci-layout:missing:1", "oci-layout:", "registry:Upper/Case Name"} {
		if got, err := Parse(text); err == nil {
			t.Errorf("%s gave %+v", text, got)
		}
	}
}
