// Command tally sums up the logs of "make test-kvm", and fails on a test that
// failed, never finished, or was skipped without being on the list of allowed skips.
package main

import (
	"flag"
	"fmt"
	"log"
	"os"
)

func main() {
	log.SetFlags(0)
	allowedFile := flag.String("allowed", "", "the `file` that lists the tests which may be skipped")
	listDeferred := flag.Bool("deferred", false, "only list the tests that still need a host with KVM")
	flag.Parse()

	results := results{}
	for _, path := range flag.Args() {
		results.add(read(path))
	}
	if *listDeferred {
		for _, name := range results.deferred() {
			fmt.Println(name)
		}
		return
	}
	summary, ok := results.summarise(parseAllowed(read(*allowedFile)))
	fmt.Print(summary)
	if !ok {
		os.Exit(1)
	}
}

func read(path string) string {
	text, err := os.ReadFile(path)
	if err != nil {
		log.Fatal(err)
	}
	return string(text)
}
