package main

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
)

// deferral is how the tests' needVMM explains its skip.
const deferral = "deferred to the emulated KVM host"

// status is ordered so that a test which ran twice, outside the emulated host and in it, has the greater of its two.
type status int

const (
	deferred status = iota
	skipped
	passed
	failed
)

type result struct {
	status status
	output string
}

// results are by the full name of each test and subtest.
type results map[string]result

// marker matches the lines by which -test.v=test2json says whose output follows, and how a test ended.
var marker = regexp.MustCompile(`^(?:=== (RUN|CONT|NAME|PAUSE)|--- (PASS|FAIL|SKIP):) *(\S*)`)

// figures matches the line with which a benchmark ends, in place of a verdict.
var figures = regexp.MustCompile(`(?m)^(Benchmark\w+)(?:-\d+)?\s+\d+\s`)

// add takes in the output of one run of the tests.
func (r results) add(log string) {
	run := results{}
	// Only the testing package starts a line with this byte, so a test's own output cannot pass for a verdict.
	for _, part := range strings.Split(log, "\x16")[1:] {
		line, output, _ := strings.Cut(part, "\n")
		match := marker.FindStringSubmatch(line)
		if match == nil || match[3] == "" {
			continue
		}
		test := run[match[3]]
		test.output += output
		switch verb := match[1] + match[2]; {
		case verb == "RUN" && figures.MatchString(output):
			test.status = passed
		case verb == "RUN", verb == "FAIL": // a test that never ends has failed
			test.status = failed
		case verb == "PASS":
			test.status = passed
		case verb == "SKIP" && strings.Contains(test.output, deferral):
			test.status = deferred
		case verb == "SKIP":
			test.status = skipped
		}
		run[match[3]] = test
	}
	if len(run) == 0 {
		run["(no test ran)"] = result{failed, log}
	}
	for name, test := range run {
		if earlier, ran := r[name]; !ran || test.status > earlier.status {
			r[name] = test
		}
	}
}

// deferred returns the top-level tests of which some part is yet to run.
func (r results) deferred() (names []string) {
	for name, test := range r {
		if top, _, _ := strings.Cut(name, "/"); test.status == deferred {
			names = append(names, top)
		}
	}
	return slices.Compact(slices.Sorted(slices.Values(names)))
}

// parseAllowed reads lines of a test's name and the reason why it may be skipped.
func parseAllowed(text string) map[string]string {
	allowed := map[string]string{}
	for line := range strings.Lines(text) {
		if name, reason, _ := strings.Cut(line, " "); !strings.HasPrefix(name, "#") {
			allowed[name] = strings.TrimSpace(reason)
		}
	}
	return allowed
}

// summarise counts top-level tests that passed, but every subtest that failed or was skipped.
func (r results) summarise(allowed map[string]string) (_ string, ok bool) {
	var summary strings.Builder
	var passes, failures, skips, unlisted int
	for _, name := range slices.Sorted(maps.Keys(r)) {
		switch test := r[name]; {
		case test.status == passed && !strings.Contains(name, "/"):
			passes++
		case test.status == failed:
			failures++
			fmt.Fprintf(&summary, "FAILED %s\n%s", name, test.output)
		case test.status == deferred:
			failures++
			fmt.Fprintf(&summary, "FAILED %s: it never finished in the emulated host\n", name)
		case test.status == skipped && allowed[name] == "":
			unlisted++
			fmt.Fprintf(&summary, "SKIPPED, which is not allowed: %s\n%s", name, test.output)
		case test.status == skipped:
			skips++
			fmt.Fprintf(&summary, "skipped %s: %s\n", name, allowed[name])
		}
	}
	fmt.Fprintf(&summary, "%d passed, %d failed, %d skipped\n", passes, failures, skips+unlisted)
	return summary.String(), failures+unlisted == 0
}
