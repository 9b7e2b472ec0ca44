// Command tally sums up the runs of "make test-kvm" on one tree, and fails on a test that
// failed, never finished, or was skipped without being on the list of allowed skips.
// Each argument is the folder of one run's logs, the oldest first.
package main

import (
	"flag"
	"fmt"
	"log"
	"maps"
	"os"
	"path/filepath"
	"regexp"
)

func main() {
	log.SetFlags(0)
	allowedFile := flag.String("allowed", "", "the `file` that lists the tests which may be skipped")
	pattern := flag.String("run", ".", "count only the last run's tests, and earlier runs' that match this `pattern`")
	listDeferred := flag.Bool("deferred", false, "only list the tests that still need a host with KVM")
	listPassed := flag.Bool("passed", false, "only list the tests that need not run again")
	flag.Parse()
	wanted, err := regexp.Compile(*pattern)
	if err != nil {
		log.Fatal(err)
	}

	all := results{}
	for _, dir := range flag.Args() {
		maps.DeleteFunc(all, func(name string, _ result) bool { return name == noTest || !wanted.MatchString(topLevel(name)) })
		all.replace(readRun(dir))
	}
	allowed := parseAllowed(read(*allowedFile))
	switch {
	case *listDeferred:
		printLines(all.deferred())
	case *listPassed:
		printLines(all.passed(allowed))
	default:
		summary, ok := all.summarise(allowed)
		fmt.Print(summary)
		if !ok {
			os.Exit(1)
		}
	}
}

func readRun(dir string) results {
	entries, err := os.ReadDir(dir)
	if err != nil {
		log.Fatal(err)
	}
	run := results{}
	for _, entry := range entries {
		if filepath.Ext(entry.Name()) == ".log" {
			run.add(read(filepath.Join(dir, entry.Name())))
		}
	}
	return run
}

func read(path string) string {
	text, err := os.ReadFile(path)
	if err != nil {
		log.Fatal(err)
	}
	return string(text)
}

func printLines(lines []string) {
	for _, line := range lines {
		fmt.Println(line)
	}
}
