# ARGS goes to "go test", as in: make test ARGS='-run Pool -v'

.PHONY: build demo test test-race test-kvm bench kernel lint cross

build:
	CGO_ENABLED=0 go build -o bin/openenvvm ./cmd/openenvvm

demo:
	@scripts/with-testbed scripts/demo

test:
	@scripts/with-testbed scripts/test $(ARGS)

test-race:
	@scripts/with-testbed scripts/go-test-as-root ./test -race-binary -run 'Pool|Fork|Checkpoints' $(ARGS)

test-kvm:
	@scripts/with-testbed scripts/test-kvm $(ARGS)

bench:
	@scripts/with-testbed scripts/go-test-as-root ./test -run '^$$' -bench . -benchtime 1x $(ARGS)

kernel:
	@scripts/with-testbed scripts/kernel

lint:
	@scripts/lint

# Optimising would take minutes more for each target, and find no more errors.
cross:
	for target in darwin/arm64 windows/amd64 linux/arm64; do \
		CGO_ENABLED=0 GOOS=$${target%/*} GOARCH=$${target#*/} \
			go build -gcflags='all=-N -l -dwarf=false' -ldflags=-w -o /dev/null ./cmd/openenvvm || exit; \
	done
