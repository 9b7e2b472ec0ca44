package main

import (
	"slices"
	"strings"
	"testing"
)

func ran(name, verdict, output string) string {
	return "\x16=== RUN   " + name + "\n" + output + "\n\x16--- " + verdict + ": " + name + " (0.00s)\n\x16=== NAME  \n"
}

func TestOnlyPassesAndListedSkipsAreSuccess(t *testing.T) {
	outside := ran("TestA", "SKIP", deferral)
	for name, c := range map[string]struct {
		logs []string
		want string
		ok   bool
	}{
		"passed inside":         {[]string{ran("TestA", "PASS", ""), outside}, "1 passed, 0 failed, 0 skipped", true},
		"passed outside":        {[]string{ran("TestA", "PASS", ""), ran("TestA", "SKIP", "needs Docker")}, "1 passed, 0 failed, 0 skipped", true},
		"listed skip":           {[]string{ran("TestListed", "SKIP", "")}, "TestListed: its reason\n0 passed, 0 failed, 1 skipped", true},
		"unlisted skip":         {[]string{outside, ran("TestA", "SKIP", "too slow")}, "not allowed: TestA\ntoo slow", false},
		"listed with no reason": {[]string{ran("TestBare", "SKIP", "")}, "not allowed", false},
		"skipped subtest":       {[]string{ran("TestA", "PASS", ran("TestA/b", "SKIP", ""))}, "1 passed, 0 failed, 1 skipped", false},
		"failed once":           {[]string{ran("TestA", "FAIL", "why"), ran("TestA", "PASS", "")}, "FAILED TestA\nwhy", false},
		"never run inside":      {[]string{outside}, "never finished", false},
		"cut short":             {[]string{"\x16=== RUN   TestA\n--- PASS: TestA (0.00s)\npanic"}, "0 passed, 1 failed", false},
		"benchmark":             {[]string{"\x16=== RUN   BenchmarkA\nBenchmarkA\nBenchmarkA-2 \t 1\t 0.5 new/old\n"}, "1 passed, 0 failed", true},
		"none matched":          {[]string{"testing: warning: no tests to run\nPASS"}, "0 passed, 0 failed", false},
		"never started":         {[]string{"flag provided but not defined"}, "flag provided", false},
	} {
		if got, ok := runOf(c.logs...).summarise(parseAllowed("# A comment.\nTestListed its reason\nTestBare \n")); ok != c.ok || !strings.Contains(got, c.want) {
			t.Errorf("%s: got %v and %q, want %v and %q", name, ok, got, c.ok, c.want)
		}
	}
}

func TestATestIsDeferredIfAnyPartOfItIs(t *testing.T) {
	all := results{}
	all.add(ran("TestA", "PASS", ran("TestA/b", "SKIP", deferral)+ran("TestA/c", "SKIP", deferral)) + ran("TestD", "SKIP", "no cluster") + ran("TestE", "PASS", ""))
	if got := all.deferred(); !slices.Equal(got, []string{"TestA"}) {
		t.Errorf("the deferred tests are %v", got)
	}
}

func runOf(logs ...string) results {
	run := results{}
	for _, log := range logs {
		run.add(log)
	}
	return run
}

func TestALaterRunRepeatsOnlyWhatDidNotPass(t *testing.T) {
	allowed := parseAllowed("TestPartly/b its reason\n")
	all := runOf(
		ran("TestInside", "SKIP", deferral), ran("TestInside", "PASS", ""),
		ran("TestPartly", "PASS", ran("TestPartly/b", "SKIP", "")),
		ran("TestWaiting", "PASS", ran("TestWaiting/b", "SKIP", deferral)),
		ran("TestBroken", "FAIL", ran("TestBroken/b", "FAIL", "")),
		"\x16=== RUN   TestInterrupted\n",
	)
	if got := all.passed(allowed); !slices.Equal(got, []string{"TestInside", "TestPartly"}) {
		t.Errorf("the passes that are kept are %v", got)
	}

	all.replace(runOf(ran("TestBroken", "SKIP", deferral)))
	all.replace(runOf(ran("TestWaiting", "PASS", ""), ran("TestBroken", "PASS", ""), ran("TestInterrupted", "PASS", "")))
	const want = "TestBroken passed, but had failed in an earlier run on this tree\nskipped TestPartly/b: its reason\n5 passed, 0 failed, 1 skipped\n"
	if got, ok := all.summarise(allowed); !ok || got != want {
		t.Errorf("got %v and %q, want %q", ok, got, want)
	}
}
