package bench

import (
	"fmt"
	"html"
	"math"
	"strings"

	"github.com/openenvvm/openenvvm/internal/text/terminal"
)

// SVG draws each environment's times to the first reset, at the fewest live episodes. The
// scale is logarithmic, so each is a dot for the median and a line for the spread, not a bar.
func (r Report) SVG() string {
	const width, left, plot, line = 760, 170, 500, 18
	colours := map[string]string{dockerRun: "#b45309", runningContainer: "#b45309", floor: "#6b7280"}
	var shown [][]Row
	low, high, rows := math.Inf(1), math.Inf(-1), 0
	for _, result := range r.Results {
		var own []Row
		for _, row := range result.Rows {
			if row.Measure == firstReset.name && row.Live == result.levels()[0] && row.Min > 0 {
				own, rows = append(own, row), rows+1
				low, high = min(low, math.Floor(math.Log10(row.Min))), max(high, math.Floor(math.Log10(row.Max))+1)
			}
		}
		shown = append(shown, own)
	}
	x := func(ms float64) float64 { return left + plot*(math.Log10(ms)-low)/(high-low) }
	height := 84 + line*rows + (line+8)*len(shown)

	var out strings.Builder
	text := func(x float64, y int, attributes, words string) {
		fmt.Fprintf(&out, `<text x="%.0f" y="%d" %s>%s</text>`+"\n", x, y, attributes, html.EscapeString(terminal.OneLine(words)))
	}
	fmt.Fprintf(&out, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="12" fill="#111827">`+"\n", width, height)
	out.WriteString(`<rect width="100%" height="100%" fill="white"/>` + "\n")
	text(12, 22, `font-size="15" font-weight="bold"`, firstReset.title+": median and spread")
	text(12, 40, `fill="#4b5563"`, r.Host())
	for power := low; power <= high; power++ {
		ms := math.Pow(10, power)
		fmt.Fprintf(&out, `<path d="M%.0f 68V%d" stroke="#e5e7eb"/>`+"\n", x(ms), height-8)
		text(x(ms), 62, `text-anchor="middle" fill="#4b5563"`, inWords(ms))
	}
	y := 68
	for i, own := range shown {
		y += line + 8
		text(12, y, `font-weight="bold"`, r.Results[i].Name)
		for _, row := range own {
			y += line
			colour := colours[row.Name]
			if colour == "" {
				colour = "#1d4ed8"
			}
			text(24, y, "", row.Name)
			fmt.Fprintf(&out, `<path d="M%.1f %dH%.1f" stroke="%s" stroke-width="2"/><circle cx="%.1f" cy="%[2]d" r="4" fill="%[4]s"/>`+"\n", x(row.Min), y-4, x(row.Max), colour, x(row.Median))
			text(x(row.Max)+9, y, "", inWords(row.Median))
		}
	}
	return out.String() + "</svg>\n"
}

func inWords(ms float64) string {
	if ms >= 1000 {
		return figure(ms/1000) + " s"
	}
	return figure(ms) + " ms"
}
