name: Replay recorded runs
description: Shows what a pull request's list of known failures changes in the verdict of recorded runs.
inputs:
  config:
    description: The config, if it is not harness.toml or ci/harness.toml.
    default: ""
  recorded:
    description: Run directories and reports in the repository to replay too, one a line.
    default: ""
runs:
  using: composite
  steps:
    - uses: $/action/recorded
    # The change is only read, so it needs no approval.
    - uses: actions/checkout@v7
      with:
        ref: ${{ github.event.pull_request.head.sha }}
        path: source
        fetch-depth: 0
        persist-credentials: false
        allow-unsafe-pr-checkout: true
    - shell: bash
      working-directory: source
      run: python3 "$HARNESS_ACTION/replay.py"
      env:
        GATE_CONFIG: ${{ inputs.config }}
        RECORDED: ${{ inputs.recorded }}
