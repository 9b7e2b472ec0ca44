name: Validate OpenEnv environments
description: Check that OpenEnv environments build, boot and play as Firecracker microVMs.

inputs:
  targets:
    description: The folders, packages or other targets to validate, one on each line.
    default: .
  args:
    description: More flags for "openenvvm validate", quoted as for a shell.
    default: ""
  firecracker-version:
    description: The release of Firecracker to install.
    default: v1.16.1

outputs:
  junit:
    description: The path of the JUnit report.
    value: ${{ steps.validate.outputs.junit }}

runs:
  using: composite
  steps:
    - uses: actions/setup-go@v6
      with:
        go-version: stable
        cache: false
    - name: Install openenvvm and a VMM, and enable KVM
      shell: bash
      env:
        FIRECRACKER_VERSION: ${{ inputs.firecracker-version }}
      run: '"$GITHUB_ACTION_PATH/scripts/action-install"'
    - name: Validate
      id: validate
      shell: bash
      env:
        TARGETS: ${{ inputs.targets }}
        ARGS: ${{ inputs.args }}
      run: '"$GITHUB_ACTION_PATH/scripts/action"'
