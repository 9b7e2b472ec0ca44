version: "2"
linters:
  enable: [bodyclose, errorlint, misspell, nilerr, nolintlint, revive, unconvert]
  settings:
    errcheck:
      exclude-functions:
        - (*github.com/openenvvm/openenvvm/internal/store/workdir.Dir).Remove # the next owner clears what is left
        - (*github.com/coder/websocket.Conn).CloseNow
    misspell:
      locale: UK
      mode: restricted
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
