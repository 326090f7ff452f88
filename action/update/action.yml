name: Propose an update of the list
description: Opens a pull request with the edits that `harness update` draws from the post-merge runs.
inputs:
  config:
    description: The config, if it is not harness.toml or ci/harness.toml.
    default: ""
  options:
    description: More options for `harness update`, such as --prune.
    default: ""
runs:
  using: composite
  steps:
    - id: recorded
      uses: $/action/recorded
    - uses: actions/checkout@v7
      with:
        ref: ${{ github.event.repository.default_branch }}
        path: source
        # `update` counts only the runs of commits that the branch contains.
        fetch-depth: 0
        filter: blob:none
    - if: steps.recorded.outputs.run
      shell: bash
      working-directory: source
      run: python3 "$HARNESS_ACTION/update.py"
      env:
        BRANCH: ${{ github.event.repository.default_branch }}
        GATE_CONFIG: ${{ inputs.config }}
        OPTIONS: ${{ inputs.options }}
        GH_TOKEN: ${{ github.token }}
