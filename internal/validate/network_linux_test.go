package validate

import (
	"strings"
	"testing"

	"github.com/openenvvm/openenvvm/internal/docker"
	"github.com/openenvvm/openenvvm/internal/text/report"
)

func TestOnlyTheNetworksFaultsLeaveABuildUnjudged(t *testing.T) {
	for _, c := range []struct {
		build docker.BuildError
		want  string
	}{
		{docker.BuildError{Output: "Cloning\nfatal: Could not resolve host: example.test\n"}, "cannot reach: fatal: Could not resolve host: example.test"},
		{docker.BuildError{Step: "[internal] load metadata for example.test/base", Message: "lookup example.test: no such host"}, "its base image"},
		{docker.BuildError{Output: "HfHubHTTPError: 403 Forbidden: None."}, "refused to this machine (403 Forbidden)"},
		{docker.BuildError{Output: "curl: (22) The requested URL returned error: 403"}, "refused to this machine"},
		{docker.BuildError{Output: "curl: (22) The requested URL returned error: 404"}, ""},
		{docker.BuildError{Output: `File "setup.py", line 403, in <module>`}, ""},
	} {
		got, found := networkFault(&c.build)
		if found != (c.want != "") || found && (got.Status != report.Error || !strings.Contains(got.Message, c.want)) {
			t.Errorf("%+v gave %+v, want %q", c.build, got, c.want)
		}
	}
}
