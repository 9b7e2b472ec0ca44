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
	// unfinished was cut short, by an interruption or by another test's panic.
	unfinished
	failed
)

type result struct {
	status status
	output string
	// failedBefore is set if the test failed in an earlier run on the same tree, and so fails by chance.
	failedBefore bool
}

// noTest stands for a log in which the tests did not start.
const noTest = "(no test ran)"

func topLevel(name string) string {
	top, _, _ := strings.Cut(name, "/")
	return top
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
		case verb == "RUN":
			test.status = unfinished
		case verb == "FAIL":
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
	if len(run) == 0 && !strings.Contains(log, "no tests to run") {
		run[noTest] = result{status: failed, output: log}
	}
	for name, test := range run {
		if earlier, ran := r[name]; !ran || test.status > earlier.status {
			r[name] = test
		}
	}
}

// replace takes in a later run, whose tests lose their earlier results, those of their subtests too.
func (r results) replace(later results) {
	for name, test := range later {
		test.failedBefore = r[name].status == failed || r[name].failedBefore
		later[name] = test
	}
	maps.DeleteFunc(r, func(name string, _ result) bool {
		_, ranAgain := later[topLevel(name)]
		return ranAgain
	})
	maps.Copy(r, later)
}

// passed returns the top-level tests of which every part passed, or was skipped as allowed.
func (r results) passed(allowed map[string]string) (names []string) {
	unsettled := map[string]bool{}
	for name, test := range r {
		if test.status != passed && (test.status != skipped || allowed[name] == "") {
			unsettled[topLevel(name)] = true
		}
	}
	for name, test := range r {
		if test.status == passed && name == topLevel(name) && !unsettled[name] {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

// deferred returns the top-level tests of which some part is yet to run.
func (r results) deferred() (names []string) {
	for name, test := range r {
		if test.status == deferred {
			names = append(names, topLevel(name))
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
			if test.failedBefore {
				fmt.Fprintf(&summary, "%s passed, but had failed in an earlier run on this tree\n", name)
			}
		case test.status >= unfinished:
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
	return summary.String(), failures+unlisted == 0 && len(r) > 0
}
