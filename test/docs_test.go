//go:build linux

package test

import (
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
)

var runDocs = flag.Bool("docs", false, "run the README and the tutorial")

// block is a fenced part of a page.
type block struct{ language, text string }

func blocksOf(t *testing.T, page string) (blocks []block) {
	for _, match := range regexp.MustCompile("(?ms)^```(\\w+)\n(.*?)^```$").FindAllStringSubmatch(read(t, "..", page), -1) {
		blocks = append(blocks, block{match[1], match[2]})
	}
	return blocks
}

// reader follows a page in a copy of the checkout, with a new virtual environment.
type reader struct {
	t        *testing.T
	checkout string
	env      []string
	// server is what runs in the reader's other terminal.
	server *process
}

// newReader stands in for only what a test cannot have as a user does: it is root already, it installs
// nothing on this machine, pip is uv's for speed, and this machine's Docker may need flags.
func newReader(t *testing.T) *reader {
	if !*runDocs {
		t.Skip(`this takes many minutes, so "make test-docs" runs it`)
	}
	home := t.TempDir()
	tools := writeTree(t, map[string]string{
		"sudo":      `exec "$@"`,
		"install":   fmt.Sprintf(`[ "$2" = /usr/local/bin/ ] && cp "$1" %q`, home),
		"pip":       `exec "$OPENENVVM_TEST_UV" pip "$@"`,
		"openenvvm": fmt.Sprintf(`case "$1:$2" in convert:* | *:my_env) set -- "$@" %s ;; esac; exec %q "$@"`, strings.Join(convertArgs("", "")[4:], " "), home+"/openenvvm"),
	})
	for _, name := range names(t, tools) {
		check(t, os.WriteFile(filepath.Join(tools, name), []byte("#!/bin/sh\n"+read(t, tools, name)+"\n"), 0))
		check(t, os.Chmod(filepath.Join(tools, name), 0o755))
	}
	uv := os.Getenv("OPENENVVM_TEST_UV")
	r := &reader{t: t, checkout: "..", env: append([]string{
		"VIRTUAL_ENV=" + home + "/venv", "PATH=" + strings.Join([]string{tools, home + "/venv/bin", os.Getenv("PATH"), filepath.Dir(uv)}, ":"),
	}, noCallsHome...)}
	r.run(block{"sh", fmt.Sprintf(`mkdir %[1]q && git -c safe.directory="*" ls-files -z -co --exclude-standard | tar -c --null -T - | tar -x -C %[1]q
		%q venv -q --python "$OPENENVVM_TEST_NEW_PYTHON" "$VIRTUAL_ENV"`, home+"/checkout", uv)})
	r.checkout = home + "/checkout"
	return r
}

func (r *reader) command(b block) *process {
	p := openenvvm(r.t)
	p.cmd.Path, p.cmd.Args = "/bin/bash", []string{"bash", "-ec", b.text}
	if b.language == "python" {
		p.cmd.Args = []string{"bash", "-c", `exec python -c "$0"`, b.text}
	}
	p.cmd.Dir = r.checkout
	return p.withEnv(r.env...)
}

func (r *reader) run(b block) string {
	r.t.Helper()
	return r.command(b).succeeds().output()
}

// follow returns all that the page's blocks printed. A last line that serves keeps running, and a block of text is what it must then print.
func (r *reader) follow(blocks []block) (printed string) {
	serves := regexp.MustCompile(`(?m)^sudo openenvvm (run|pool) .*\n\z`)
	for _, b := range blocks {
		r.t.Logf("%s", b.text)
		switch last := serves.FindString(b.text); {
		case strings.HasPrefix(b.text, "make demo"): // which would run the tests from inside one
		case b.language == "text":
			r.server.awaitWithin(2*startPatience(), regexp.QuoteMeta(strings.TrimSpace(b.text)))
		case last != "":
			printed += r.run(block{b.language, strings.TrimSuffix(b.text, last)})
			r.server = r.command(block{b.language, "exec " + last}).start()
			r.server.awaitWithin(2*startPatience(), "Serving ")
		default:
			printed += r.run(b)
		}
	}
	r.server.signal(syscall.SIGINT)
	if status := r.server.wait(); status != 0 {
		r.t.Errorf("after Ctrl-C the exit status is %d", status)
	}
	return printed
}

func TestDocsREADME(t *testing.T) {
	wantPhrases(t, newReader(t).follow(blocksOf(t, "README.md")), "reward: ", "1\n1\n1\n", "1.000")
}

func TestDocsTutorial(t *testing.T) {
	r := newReader(t)
	r.run(blocksOf(t, "README.md")[0])
	wantPhrases(t, r.follow(blocksOf(t, "docs/tutorial.md")), "Hello\n", "grad_norm")
	if !isThere(r.checkout + "/trained/model.safetensors") {
		t.Error("no model was saved")
	}
}

// TestDocsLinksLeadSomewhere needs no VM, and runs in CI.
func TestDocsLinksLeadSomewhere(t *testing.T) {
	listed, err := exec.Command("git", "-c", "safe.directory=*", "-C", "..", "ls-files", "*.md").Output()
	if *prepared {
		t.Skip("the emulated KVM host has no Git")
	}
	check(t, err)
	for page := range strings.FieldsSeq(string(listed)) {
		for _, link := range regexp.MustCompile(`\]\(([^):#]*)(#[^)]*)?\)`).FindAllStringSubmatch(read(t, "..", page), -1) {
			target := filepath.Join("..", page)
			if link[1] != "" {
				target = filepath.Join(filepath.Dir(target), link[1])
			}
			if !isThere(target) || link[2] != "" && !hasHeading(read(t, target), link[2]) {
				t.Errorf("%s has the broken link %s%s", page, link[1], link[2])
			}
		}
	}
}

func hasHeading(page, anchor string) bool {
	for _, heading := range regexp.MustCompile(`(?m)^#+ (.*)$`).FindAllStringSubmatch(page, -1) {
		words := regexp.MustCompile(`[^\w -]`).ReplaceAllString(strings.ToLower(heading[1]), "")
		if "#"+strings.ReplaceAll(words, " ", "-") == anchor {
			return true
		}
	}
	return false
}
