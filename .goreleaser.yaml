version: 2
project_name: openenvvm

before:
  hooks:
    - make manual

builds:
  - main: ./cmd/openenvvm
    env: [CGO_ENABLED=0]
    # Snapshots are keyed on the build id, so it must not be stripped.
    ldflags: ["-s -w -X main.release={{ .Version }}"]
    targets: [linux_amd64, linux_arm64, darwin_amd64, darwin_arm64, windows_amd64]

archives:
  - formats: [tar.gz]
    format_overrides:
      - {goos: windows, formats: [zip]}
    files: [LICENSE, README.md, CHANGELOG.md, COMPATIBILITY.md, docs/*]

nfpms:
  - formats: [deb]
    maintainer: The openenvvm authors
    homepage: https://github.com/openenvvm/openenvvm
    description: Run OpenEnv environments as Firecracker microVMs
    license: MIT
    section: admin
    recommends: [ca-certificates]
    suggests: [docker.io, git, qemu-system-x86 | qemu-system-arm]
    contents:
      - {src: bin/manual/*.1.gz, dst: /usr/share/man/man1/}
      - {src: bin/manual/bash, dst: /usr/share/bash-completion/completions/openenvvm}
      - {src: bin/manual/zsh, dst: /usr/share/zsh/vendor-completions/_openenvvm}
      - {src: bin/manual/fish, dst: /usr/share/fish/vendor_completions.d/openenvvm.fish}
      - {src: deploy/systemd/openenvvm-pool@.service, dst: /usr/lib/systemd/system/openenvvm-pool@.service}
      - {src: LICENSE, dst: /usr/share/doc/openenvvm/copyright}
      - {src: CHANGELOG.md, dst: /usr/share/doc/openenvvm/CHANGELOG.md}
      - {src: docs/*.md, dst: /usr/share/doc/openenvvm/}
