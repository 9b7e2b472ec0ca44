name: bench

on:
  workflow_dispatch:
  schedule:
    - cron: "17 3 * * 1"

permissions:
  contents: read

jobs:
  kvm:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-go@v6
        with:
          go-version: stable
      - name: Install openenvvm and Firecracker
        run: scripts/action-install
      - run: make kernel
      - name: Make the environment that "openenv init" writes
        run: pipx run openenv init template_env --output-dir "$RUNNER_TEMP"
      # Naming the VMM makes a runner without KVM fail, rather than give emulated figures.
      - name: Measure
        shell: bash # for pipefail
        run: >-
          sudo env "PATH=$PATH" openenvvm bench "$RUNNER_TEMP/template_env" envs/tictactoe_env
          --vmm firecracker --kernel bin/kernel/vmlinux --runs 9 --json --svg bench.svg | tee bench.json
      - uses: actions/upload-artifact@v4
        with:
          name: bench
          path: bench.*
