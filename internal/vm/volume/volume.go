// Package volume gives guests the host's folders and files. Each is written
// once as a read-only disk, which every VM shares.
package volume

import (
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
)

// Max is how many volumes a VM can have, since each takes one of its few device slots.
const Max = 8

// Volume is a folder or file of the host, and where a guest finds it.
type Volume struct{ Source, Target string }

// ParseAll reads volumes written as SRC:DST, and puts outer targets before inner ones.
func ParseAll(texts []string) (volumes []Volume, err error) {
	if len(texts) > Max {
		return nil, fmt.Errorf("-v is given %d times, but a VM takes %d volumes; put some in one folder", len(texts), Max)
	}
	for _, text := range texts {
		v, err := parse(text)
		if err != nil {
			return nil, fmt.Errorf("-v %s: %w", text, err)
		}
		if slices.ContainsFunc(volumes, func(other Volume) bool { return other.Target == v.Target }) {
			return nil, fmt.Errorf("-v names %s twice; give each volume its own place", v.Target)
		}
		volumes = append(volumes, v)
	}
	slices.SortFunc(volumes, func(a, b Volume) int { return strings.Compare(a.Target, b.Target) })
	return volumes, nil
}

func parse(text string) (v Volume, err error) {
	if strings.HasSuffix(text, ":rw") {
		return v, fmt.Errorf("volumes are read-only, since VMs share them; leave out :rw")
	}
	text = strings.TrimSuffix(text, ":ro")
	colon := strings.LastIndex(text, ":/")
	if colon < 1 || path.Clean(text[colon+1:]) == "/" {
		return v, fmt.Errorf("write SRC:DST, where DST is an absolute path below /")
	}
	v.Target = path.Clean(text[colon+1:])
	if v.Source, err = filepath.Abs(text[:colon]); err == nil {
		v.Source, err = filepath.EvalSymlinks(v.Source)
	}
	if err != nil {
		return v, fmt.Errorf("%w; SRC must be a folder or file of this machine", err)
	}
	if info, err := os.Stat(v.Source); err != nil || !info.IsDir() && !info.Mode().IsRegular() {
		return v, fmt.Errorf("%s is neither a folder nor a plain file, and a VM can share nothing else", v.Source)
	}
	return v, nil
}
