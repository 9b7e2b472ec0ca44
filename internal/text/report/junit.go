package report

import (
	"encoding/xml"
	"fmt"
	"io"
	"strings"

	"github.com/openenvvm/openenvvm/internal/text/terminal"
)

type junitCounts struct {
	Tests    int `xml:"tests,attr"`
	Failures int `xml:"failures,attr"`
	Errors   int `xml:"errors,attr"`
}

type junitSuite struct {
	Name string `xml:"name,attr"`
	junitCounts
	Skipped int         `xml:"skipped,attr"`
	Time    string      `xml:"time,attr"`
	Cases   []junitCase `xml:"testcase"`
}

type junitCase struct {
	Name    string        `xml:"name,attr"`
	Class   string        `xml:"classname,attr"`
	Time    string        `xml:"time,attr"`
	Failure *junitOutcome `xml:"failure"`
	Error   *junitOutcome `xml:"error"`
	Skipped *junitOutcome `xml:"skipped"`
	Out     string        `xml:"system-out,omitempty"`
}

type junitOutcome struct {
	Message string `xml:"message,attr"`
	Text    string `xml:",chardata"`
}

// JUnit writes a suite for each target, and a case for each check. JUnit has no
// warnings, so those pass, with their text as output.
func (r Report) JUnit(to io.Writer) error {
	var all struct {
		XMLName xml.Name `xml:"testsuites"`
		junitCounts
		Suites []junitSuite `xml:"testsuite"`
	}
	for _, t := range r.Targets {
		suite := junitSuite{Name: terminal.OneLine(t.Target), Time: fmt.Sprintf("%.3f", t.Seconds)}
		for _, c := range t.Checks {
			text := terminal.Clean(strings.TrimSpace(c.Message+"\n"+c.Remedy) + terminal.Quote("Last output", c.Output))
			outcome := &junitOutcome{Message: terminal.OneLine(c.Message), Text: text}
			one := junitCase{Name: c.Name, Class: suite.Name, Time: fmt.Sprintf("%.3f", c.Seconds)}
			suite.Tests++
			switch c.Status {
			case Fail:
				one.Failure = outcome
				suite.Failures++
			case Error:
				one.Error = outcome
				suite.Errors++
			case Skip:
				one.Skipped = outcome
				suite.Skipped++
			default:
				one.Out = string(c.Status) + ": " + text
			}
			suite.Cases = append(suite.Cases, one)
		}
		all.Tests, all.Failures, all.Errors = all.Tests+suite.Tests, all.Failures+suite.Failures, all.Errors+suite.Errors
		all.Suites = append(all.Suites, suite)
	}
	text, err := xml.MarshalIndent(all, "", "  ")
	if err == nil {
		_, err = fmt.Fprintf(to, "%s%s\n", xml.Header, text)
	}
	return err
}
