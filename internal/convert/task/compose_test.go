package task

import (
	"strings"
	"testing"

	"github.com/openenvvm/openenvvm/internal/bundle"
)

func withCompose(text string) map[string]string {
	return map[string]string{ConfigFile: "", "environment/docker-compose.yaml": text}
}

func TestAComposeFileWithOnlyMainIsRead(t *testing.T) {
	older := read(t, withCompose(`services:
  main:
    build: {context: "${CONTEXT_DIR}"}
    image: ${MAIN_IMAGE_NAME}
    command: ["sh", "-c", "sleep infinity"]
    environment: ["TEST_DIR=${TEST_DIR}", KEY, "A=$$b=${C:-d}"]
    volumes: ["${HOST_VERIFIER_LOGS_PATH}:${ENV_VERIFIER_LOGS_PATH}"]
    deploy: {resources: {limits: {cpus: "${CPUS}"}}}
    privileged: false`)).Environment
	wantEqual(t, Service{Context: ".", Env: map[string]string{"A": "$b=d"}, FromHost: []string{"KEY", "TEST_DIR"}}, older.Service)

	e := read(t, withCompose(`services:
  main:
    build: {context: app, dockerfile: Other, args: {V: 1}}
    entrypoint: []
    command: serve "a b"
    environment: {N: 1}
    user: 1000
    working_dir: /srv
    network_mode: none
    healthcheck: {test: test -e /ready, interval: 1s}`)).Environment
	wantEqual(t, Service{
		Context: "app", Dockerfile: "Other", BuildArgs: map[string]string{"V": "1"}, Env: map[string]string{"N": "1"},
		Command: []string{"serve", "a b"}, User: "1000", WorkingDir: "/srv", Offline: true,
	}, e.Service)
	wantEqual(t, offline, e.Manifest.Network)
	wantEqual(t, bundle.Image{
		User: "1000", WorkingDir: "/srv", Healthcheck: &bundle.Healthcheck{Command: []string{"/bin/sh", "-c", "test -e /ready"}, Interval: 1, Timeout: 30, Retries: 3},
	}, e.Service.Apply(bundle.Image{Entrypoint: []string{"replaced"}}))
}

func TestWhatAVMCannotHaveIsRefusedByName(t *testing.T) {
	for text, want := range map[string]string{
		"services: {main: {depends_on: [db]}, db: {}, cache: {}}":                                     "beside main (cache, db)",
		"services: {main: {cap_add: [NET_ADMIN], privileged: true}}":                                  "cap_add and privileged",
		"services: {main: {volumes: ['./data:/data']}}":                                               `the volume "./data:/data"`,
		"services: {main: {network_mode: host}}":                                                      `network_mode "host"`,
		"services: {main: {build: {target: test}}}":                                                   "build.target",
		"services: {main: {deploy: {resources: {reservations: {devices: [{capabilities: [gpu]}]}}}}}": "a GPU",
		"include: [other.yaml]":                                                                       "includes",
		"services: [":                                                                                 "docker-compose.yaml",
	} {
		if _, err := Read(write(t, t.TempDir(), withCompose(text))); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gave %v", text, err)
		}
	}
}
