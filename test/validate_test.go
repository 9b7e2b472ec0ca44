//go:build linux

package test

import (
	"bytes"
	"encoding/json"
	"encoding/xml"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/openenvvm/openenvvm/internal/network/relay"
	"github.com/openenvvm/openenvvm/internal/text/report"
)

func validated(t *testing.T, args ...string) (result report.Report, status int) {
	t.Helper()
	if strings.HasSuffix(args[0], ".microvm") {
		needVMM(t)
	}
	var stdout bytes.Buffer
	p := openenvvm(t, append([]string{"validate", "--json", "--vmm", *vmm}, args...)...)
	p.cmd.Stdout = &stdout
	status = p.start().wait()
	check(t, json.Unmarshal(stdout.Bytes(), &result))
	return result, status
}

// verdict is what one check should say. Unless it fails, every other must pass or be skipped.
type verdict struct {
	check  string
	status report.Status
	phrase string
}

func (want verdict) assert(t *testing.T, args ...string) report.Target {
	t.Helper()
	result, status := validated(t, args...)
	target := result.Targets[0]
	if wantStatus := map[report.Status]int{report.Fail: 1, report.Error: 2}[want.status]; status != wantStatus || target.Status != want.status {
		t.Errorf("%s with exit status %d, want %s with %d", target.Status, status, want.status, wantStatus)
	}
	if !slices.ContainsFunc(target.Checks, func(c report.Check) bool {
		return c.Name == want.check && c.Status == want.status && strings.Contains(c.Message+c.Remedy+c.Output, want.phrase) && (c.Remedy != "") == (c.Status != report.Pass)
	}) {
		t.Errorf("no check is %+v", want)
	}
	return target
}

// faultyURL runs the probe on this machine, with a fault.
func faultyURL(t *testing.T, fault string) string {
	needDocker(t)
	source, err := probeSource()
	check(t, err)
	p := openenvvm(t).withEnv("FAULT=" + fault)
	p.cmd.Path, p.cmd.Args = source+"/probe", []string{"probe", "faulty", "127.0.0.1:0"}
	return "http://" + p.start().await(`listening on (\S+)\n`)[1]
}

func TestValidateFindsTheFaultsOfARunningServer(t *testing.T) {
	t.Parallel()
	for fault, want := range map[string]verdict{
		"none":         {"episode", report.Pass, "stateful HTTP, from its legal moves"},
		"only tools":   {"routes", report.Warn, "has no state"},
		"no health":    {"routes", report.Fail, "404"},
		"raises":       {"episode", report.Fail, "status 500"},
		"hangs":        {"episode", report.Fail, "no answer came within"},
		"hides moves":  {"episode", report.Warn, "--action"},
		"wrong type":   {"observations", report.Fail, "/task"},
		"NaN":          {"rewards", report.Fail, "NaN"},
		"ignores seed": {"seed", report.Warn, "differs in task"},
	} {
		t.Run(fault, func(t *testing.T) { want.assert(t, faultyURL(t, fault), "--timeout", "5s") })
	}
	hiding := faultyURL(t, "hides moves")
	verdict{"episode", report.Pass, "from --action"}.assert(t, hiding, "--action", `{"move": 7}`)
	verdict{"episode", report.Fail, "only 7"}.assert(t, hiding, "--action", `{"move": 1}`)
}

func TestValidateFindsTheFaultsOfAVM(t *testing.T) {
	t.Parallel()
	outside, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	go relay.Serve(t.Context(), outside, func(conn net.Conn) { _, _ = io.Copy(conn, conn) })
	port := fmt.Sprint(outside.Addr().(*net.TCPAddr).Port)
	connected := []string{"--allow-host", port, "-e", "OUTSIDE=" + port}
	for fault, c := range map[string]struct {
		verdict
		flags []string
	}{
		"counter":          {verdict{"variety", report.Warn, "resets in one VM change task"}, nil},
		"hog":              {verdict{"memory", report.Fail, "--memory 384"}, []string{"--cold"}},
		"holds connection": {verdict{"snapshot", report.Warn, "were open at the snapshot"}, connected},
		"needs connection": {verdict{"snapshot", report.Fail, "plays in a cold VM, but in a restored one"}, connected},
		"raises":           {verdict{"episode", report.Fail, "the step's traceback"}, []string{"--cold"}},
	} {
		t.Run(fault, func(t *testing.T) {
			t.Parallel()
			c.assert(t, slices.Concat([]string{probe.path(t), "-e", "FAULT=" + fault}, c.flags, []string{"--", "faulty", ":8000"})...)
		})
	}
	t.Run("does not build", func(t *testing.T) {
		needDocker(t)
		dir := writeTree(t, map[string]string{"Dockerfile": "FROM scratch\nCOPY missing /\n"})
		verdict{"build", report.Fail, "missing"}.assert(t, dir, "--vmm", "auto")
		if status := openenvvm(t, "validate", dir).withEnv("DOCKER_HOST=unix://" + dir + "/none").fails("could not be judged"); status != 2 {
			t.Errorf("with no Docker, the exit status is %d", status)
		}
	})
}

func TestValidateComparesAVMWithDocker(t *testing.T) {
	t.Parallel()
	needTime(t)
	needImage(t, probe.path(t))
	for fault, want := range map[string]verdict{
		"sees VM":      {"docker", report.Warn, "in_vm is false in Docker and true in the VM"},
		"needs Docker": {"docker", report.Fail, "works in Docker"},
	} {
		t.Run(fault, func(t *testing.T) {
			t.Parallel()
			want.assert(t, probe.path(t), "-e", "FAULT="+fault, "--cold", "--against-docker", "--", "faulty", ":8000")
		})
	}
	t.Run("exits", func(t *testing.T) {
		target := verdict{"boot", report.Fail, "about to exit"}.assert(t, probe.path(t), "--against-docker", "--cold", "--", "exit", "3")
		wantPhrases(t, target.Text(), "fails in Docker too")
	})
}

func TestValidateReportsEveryTargetAndKeepsTextAsText(t *testing.T) {
	t.Parallel()
	dir := writeTree(t, map[string]string{"page.md": "kept\n<!-- openenvvm validate: begin -->\nstale\n<!-- openenvvm validate: end -->\nkept too\n"})
	earlier, _ := validated(t, faultyURL(t, "none"), "-e", "KEY=s3cret", "--", "serve", "a b")
	text, _ := json.Marshal(earlier)
	check(t, os.WriteFile(dir+"/earlier.json", text, 0o644))

	p := openenvvm(t, "validate", faultyURL(t, "raises"), dir+"/earlier.json", faultyURL(t, "none"), "--jobs", "2", "--junit", dir+"/junit.xml", "--markdown", dir+"/page.md")
	if status := p.fails("an environment failed"); status != 1 {
		t.Errorf("exit status %d", status)
	}
	var junit struct {
		Failures int `xml:"failures,attr"`
		Suites   []struct {
			Failure string `xml:"testcase>failure"`
		} `xml:"testsuite"`
	}
	check(t, xml.Unmarshal([]byte(read(t, dir, "junit.xml")), &junit))
	if junit.Failures != 1 || len(junit.Suites) != 3 || !strings.Contains(junit.Suites[0].Failure, "]]><b>bold</b>") {
		t.Errorf("the XML holds %+v", junit)
	}
	page := read(t, dir, "page.md")
	wantPhrases(t, page, "kept\n", "kept too", "2 passed", `&lt;b&gt;bold&lt;/b&gt; \| \[link\](x)`, "--env KEY", "-- serve 'a b'")
	for _, unwanted := range []string{"\x1b", "\x00", "\n::error", "stale", "s3cret"} {
		if strings.Contains(page+p.output(), unwanted) {
			t.Errorf("%q is in the output or the page", unwanted)
		}
	}
}

func TestTheActionsScriptWritesTheJobSummary(t *testing.T) {
	t.Parallel()
	dir := writeTree(t, map[string]string{"summary": "an earlier step's\n"})
	script := exec.CommandContext(bounded(t), "../scripts/action")
	script.Env = append(os.Environ(), "PATH="+filepath.Dir(binary)+":"+os.Getenv("PATH"), "RUNNER_TEMP="+dir, "GITHUB_STEP_SUMMARY="+dir+"/summary", "GITHUB_OUTPUT="+dir+"/output",
		"TARGETS="+faultyURL(t, "hides moves")+"\n\n"+faultyURL(t, "NaN"), `ARGS=--action '{"move": 7}' --note '$(not run)'`)
	if output, _ := script.CombinedOutput(); script.ProcessState.ExitCode() != 1 {
		t.Errorf("exit status %d: %s", script.ProcessState.ExitCode(), output)
	}
	wantPhrases(t, read(t, dir, "summary"), "an earlier step's", "1 passed (0 with warnings), 1 failed", "(not run)")
	wantPhrases(t, read(t, dir, "output"), "junit="+dir)
}
