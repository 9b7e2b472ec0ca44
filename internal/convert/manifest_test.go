package convert

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sirupsen/logrus"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/docker"
)

func describeManifest(t *testing.T, text string, options Options) (meta bundle.Metadata, machine bundle.Machine, warnings string, err error) {
	dir := t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, "openenv.yaml"), []byte(text), 0o644); err != nil {
		t.Fatal(err)
	}
	var said strings.Builder
	log := logrus.New()
	log.Out, options.Log = &said, log
	c := &conversion{Options: options}
	err = c.readManifest(dir)
	machine = c.describe(&docker.Image{Config: bundle.Image{Cmd: []string{"serve"}}})
	return c.meta, machine, said.String(), err
}

func TestAPlainNetworkBlockIsRead(t *testing.T) {
	for text, want := range map[string]string{
		"name: a":                             "",
		"network: {}":                         "",
		"network: public":                     "",
		"# network: none":                     "",
		"tasks:\n  network:\n    level: hard": "",
		"network:\n  mode: public\n  allowed_hosts: []": "",
		"network: none":                "none",
		"Network: false":               "none",
		"network:\n\tmode: no-network": "none",
		"validation:\r\n\tnetwork:\r\n\t\tmode: No_Network\r\n":             "none",
		"network: {mode: allowlist}":                                        "none",
		"network:\n  allowed_hosts: []":                                     "none",
		"network:\n  allowed_hosts: example.com":                            "example.com",
		"network:\n  allowed-hosts: a.example, b.example":                   "a.example,b.example",
		"x: &x a.example\nnetwork: {mode: allow-list, allowed_hosts: [*x]}": "a.example",
	} {
		if meta, _, warnings, err := describeManifest(t, text, Options{}); meta.Egress != want || warnings != "" || err != nil {
			t.Errorf("%q gave %q, want %q; %s %v", text, meta.Egress, want, warnings, err)
		}
	}
}

func TestAnUnclearNetworkBlockGivesNoEgress(t *testing.T) {
	for _, text := range []string{
		"network:\n  mode: no-netwrok",
		"network:\n  mdoe: none",
		"network:\nmode: none",
		"network:none",
		"network: [example.com]",
		"network:\n  mode: [none]",
		"network:\n  mode: public\n  allowed_hosts: [example.com]",
		"network:\n  allowed_hosts: {example.com: 443}",
		"network:\n  allowed_hosts:\n    - *.example.com",
		"netwrok:\n  mode: no-network",
		"runtime:\n  network: none",
		"name: a\n---\nnetwork: none",
		"name: [unclosed\nnetwork:\n  mode: public",
		"#" + strings.Repeat("x", 5<<20),
	} {
		if meta, _, warnings, err := describeManifest(t, text, Options{}); meta.Egress != "none" || !strings.Contains(warnings, "gets no egress") || err != nil {
			t.Errorf("%.80q gave %q; %s %v", text, meta.Egress, warnings, err)
		}
	}
}

func TestASizeIsReadOrRefused(t *testing.T) {
	for size, want := range map[string]int{
		"2048": 2048, "'2048'": 2048, "2_048": 2048, "2GB": 2048, "2 GiB": 2048, "2Gi": 2048, "1.5g": 1536, "768M": 768, "null": DefaultMemoryMiB,
		"lots": 0, "2,048": 0, "-1": 0, "[1]": 0, "2048b": 0,
	} {
		text := "resources:\n  cpu: 1500m\n  memory_mb: " + size
		_, machine, _, err := describeManifest(t, text, Options{})
		if (err != nil) != (want == 0) || err == nil && machine != (bundle.Machine{MemoryMiB: want, VCPUs: 2}) {
			t.Errorf("%s gave %+v, %v", size, machine, err)
		}
		if _, _, _, err := describeManifest(t, text, Options{Machine: bundle.Machine{MemoryMiB: 256}}); err != nil {
			t.Errorf("%s was refused in spite of --memory: %v", size, err)
		}
	}
	if _, _, warnings, _ := describeManifest(t, "resources: {cpu: 1, disk_mb: big}", Options{}); !strings.Contains(warnings, "disk_mb") {
		t.Errorf("it said %q", warnings)
	}
}
