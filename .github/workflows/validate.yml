name: validate

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  examples:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: ./
        with:
          targets: |
            envs/code_env
            envs/echo_env
            envs/tictactoe_env
          args: --against-docker --jobs 2
