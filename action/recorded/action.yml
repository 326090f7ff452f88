name: Fetch the recorded run
description: Installs the harness, and fetches the history and the latest post-merge run's directories.
outputs:
  run:
    description: The run's number, or nothing if none is recorded.
    value: ${{ steps.find.outputs.run }}
runs:
  using: composite
  steps:
    - uses: $/action
    - uses: actions/cache/restore@v6
      with:
        path: history
        key: harness-history-latest
        restore-keys: harness-history-
    - id: find
      shell: bash
      run: python3 "$HARNESS_ACTION/recorded.py"
      env:
        BRANCH: ${{ github.event.repository.default_branch }}
        GH_TOKEN: ${{ github.token }}
