package bench

import (
	"fmt"
	"strings"

	"github.com/openenvvm/openenvvm/internal/text/report"
)

// Markdown returns the report as tables for a page of docs.
func (r Report) Markdown() string {
	var page strings.Builder
	fmt.Fprintf(&page, "Measured with %s: %s.\n", report.Literal(r.Tool), report.Literal(r.Host()))
	for _, result := range r.Results {
		fmt.Fprintf(&page, "\n### %s\n\n| Measure | Of | Live | Median | p95 | Spread | Samples |\n|---|---|--:|--:|--:|--:|--:|\n", report.Literal(result.Name))
		for _, m := range measures {
			title := fmt.Sprintf("%s (%s)", m.title, m.unit)
			for _, row := range result.Rows {
				if row.Measure == m.name {
					fmt.Fprintf(&page, "| %s | %s | %d | %s | %s | %s to %s | %d |\n", title, row.Name, row.Live, figure(row.Median), figure(row.P95), figure(row.Min), figure(row.Max), row.Samples)
					title = ""
				}
			}
		}
		page.WriteString("\n| Ratio of medians | Value | Spread |\n|---|--:|--:|\n")
		for _, ratio := range result.Ratios {
			fmt.Fprintf(&page, "| %s | %s | %s |\n", ratio.Name, figure(ratio.Value), ratio.spread())
		}
		for _, note := range result.Notes {
			fmt.Fprintf(&page, "\n%s\n", report.Literal(note))
		}
	}
	return page.String()
}
