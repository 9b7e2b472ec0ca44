package task

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
)

// Variables are as a task writes them. A value of the form ${NAME} or ${NAME:-DEFAULT} is the host's.
type Variables map[string]any

// Resolve returns NAME=VALUE for each variable, and the names of those that have neither a value in host nor a default.
func (v Variables) Resolve(host map[string]string) (entries, unset []string) {
	fromHost := regexp.MustCompile(`(?s)^\$\{([^}:]+)(:-(.*))?\}$`)
	for _, name := range slices.Sorted(maps.Keys(v)) {
		value := fmt.Sprint(v[name])
		if match := fromHost.FindStringSubmatch(value); match != nil {
			given, found := host[match[1]]
			switch {
			case found:
				value = given
			case match[2] != "":
				value = match[3]
			default:
				unset = append(unset, name)
				continue
			}
		}
		entries = append(entries, name+"="+value)
	}
	return entries, unset
}

func (v Variables) check() error {
	for name, value := range v {
		if name == "" || strings.Contains(name, "=") || strings.Contains(name+fmt.Sprint(value), "\x00") {
			return fmt.Errorf("the variable %q cannot be set; rename or remove it", name)
		}
	}
	return nil
}
