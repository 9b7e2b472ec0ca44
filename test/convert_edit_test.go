//go:build linux

package test

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"
)

const wholeDisk = "The whole disk must be written"

func TestAnEditRewritesOnlyWhatChanged(t *testing.T) {
	t.Parallel()
	needDocker(t)
	source := writeTree(t, map[string]string{
		"Dockerfile": shellBase + "RUN python -m venv --without-pip /venv\nCOPY app /app\nCOPY app/main.py /venv/lib/python3.11/site-packages/\n" +
			"RUN ln -s /venv /app/venv\nCMD [\"none\"]\n",
		"app/main.py": "word = 'first secret'\n", "app/other.py": "",
	})
	pkg := filepath.Join(t.TempDir(), "edited.microvm")
	convertWith := func(text string) string {
		check(t, os.WriteFile(filepath.Join(source, "app/main.py"), []byte(text), 0o644))
		return openenvvm(t, convertArgs(source, pkg, "--force")...).succeeds().output()
	}
	convertWith("word = 'first secret'\n")
	compiled := []string{setAside(t, pkg) + "/app/__pycache__/main.cpython-311.pyc", "/venv/lib/python3.11/site-packages/__pycache__/main.cpython-311.pyc"}
	for _, word := range []string{"second", "third"} {
		if output := convertWith("word = '" + word + "'\n"); !strings.Contains(output, "Updating the root disk") || strings.Contains(output, wholeDisk) {
			t.Fatalf("the %s convert printed %s", word, output)
		}
		for _, name := range append(compiled, "/app/main.py") {
			wantPhrases(t, debugfs(t, pkg, "cat "+name), word)
		}
	}
	if strings.Contains(read(t, pkg, "rootfs.ext4"), "first secret") {
		t.Error("the disk still holds what the edit removed")
	}
	check(t, exec.Command("e2fsck", "-fn", filepath.Join(pkg, "rootfs.ext4")).Run())

	t.Run("against a whole conversion", func(t *testing.T) {
		needTime(t)
		whole, _ := converted(t, source, nil)
		for _, name := range []string{"/app", "/app/main.py", "/app/other.py", "/app/venv", "/venv/lib/python3.11/site-packages", "/etc"} {
			if got, want := debugfs(t, pkg, "stat "+name), debugfs(t, whole, "stat "+name); got != want {
				t.Errorf("%s is\n%s\nwant\n%s", name, got, want)
			}
		}
		for _, name := range compiled {
			if debugfs(t, pkg, "cat "+name) != debugfs(t, whole, "cat "+name) {
				t.Errorf("%s differs", name)
			}
		}
	})
	t.Run("what does not fit", func(t *testing.T) {
		needTime(t)
		wantPhrases(t, convertWith("word = \n"), wholeDisk, "did not compile")
		check(t, os.Remove(filepath.Join(source, "app/other.py")))
		wantPhrases(t, convertWith("word = \n"), wholeDisk, "other.py' has gone")
		if debugfs(t, pkg, "cat "+compiled[0]) != "" || strings.Contains(debugfs(t, pkg, "ls /app"), "other.py") {
			t.Error("the disk has a file that the image has not")
		}
	})
}

// putDependenciesFirst changes the Dockerfile of "openenv init" as docs/convert.md advises.
func putDependenciesFirst(b *testing.B, source string) {
	path := filepath.Join(source, "server/Dockerfile")
	text := read(b, path)
	for _, change := range [][2]string{
		{`COPY \. /app/env`, "COPY pyproject.toml uv.loc[k] /app/env/"},
		{`RUN --mount\S+ \\\n.*\n\s+uv sync --frozen --no-editable(.*\\\n)+\s+fi`, ""},
		{`COPY --from=builder /app/env /app/env`, "COPY . /app/env"},
	} {
		pattern := regexp.MustCompile(change[0])
		if !pattern.MatchString(text) {
			b.Fatalf("the template's Dockerfile has no %s", pattern)
		}
		text = pattern.ReplaceAllLiteralString(text, change[1])
	}
	check(b, os.WriteFile(path, []byte(text), 0o644))
}

// BenchmarkConvertAfterEdit adds a line to the template of "openenv init", and converts it with this build and with
// the first release in turn. The template installs its dependencies again after any edit, so it is also timed without that.
func BenchmarkConvertAfterEdit(b *testing.B) {
	release := filepath.Join(*workDir, "release")
	buildRelease(b, releases[0], release)
	// Each run has new folders, and so new images.
	defer exec.Command("sh", "-c", `docker images --format '{{.Repository}}:{{.Tag}}' '*/editbench' | xargs -r docker rmi`).Run() //nolint:errcheck // they only take room
	for _, layout := range []string{"dependencies-first", "stock"} {
		b.Run(layout, func(b *testing.B) {
			rows, edits := timings{}, map[string]func(){}
			for row, program := range map[string]string{"old": release, "new": binary} {
				source := filepath.Join(b.TempDir(), "editbench")
				python(b, "-m", "openenv.cli", "init", "editbench", "--output-dir", filepath.Dir(source))
				if layout != "stock" {
					putDependenciesFirst(b, source)
				}
				convert := func() {
					p := openenvvm(b, convertArgs(source, source+".microvm", "--force")...)
					p.cmd.Path = program
					p.succeeds()
				}
				convert()
				edits[row] = func() {
					file := filepath.Join(source, "server/editbench_environment.py")
					check(b, os.WriteFile(file, []byte(read(b, file)+"EDITED = '"+time.Now().Format(time.StampMilli)+"'\n"), 0o644))
					syscall.Sync()
					rows.time(row, convert)
				}
			}
			for range *benchRuns {
				edits["old"]()
				edits["new"]()
			}
			rows.report(b, [2]string{"new", "old"})
		})
	}
}
