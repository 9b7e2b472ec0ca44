package dockerfile

import (
	"testing"
)

func FuzzEditsOfAStrangersDockerfile(f *testing.F) {
	for _, text := range []string{"ARG B=x\nFROM ${B} AS a\nRUN uv sync \\\n --frozen\nCOPY --from=y uv.lock /\n", "# escape=`\nFROM", "FROM x\nRUN <<E\n", "FROM x\nCOPY [\"\"]\nRUN\\"} {
		f.Add([]byte(text))
	}
	images, _ := ParseBaseImages([]string{"mirror"})
	f.Fuzz(func(t *testing.T, text []byte) {
		_ = Inputs(text)
		_, _ = IgnoreLock(text)
		_, _, _ = TrustCertificates(text, []byte("pem"), true)
		if rewritten, err := images.Rewrite(text, nil); err == nil && len(rewritten) == 0 {
			t.Error("the Dockerfile was lost")
		}
	})
}
