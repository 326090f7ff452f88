name: Install the harness
description: Puts `harness` on the PATH, built from this action's own commit or taken from the cache.
runs:
  using: composite
  steps:
    - id: source
      shell: bash
      run: '"$GITHUB_ACTION_PATH/install" key'
    # GitHub finds a cache entry only by the exact path string that it was saved with.
    # So the path is relative: absolute paths differ between runners.
    - id: cache
      uses: actions/cache/restore@v6
      with:
        path: .harness-bin
        key: ${{ steps.source.outputs.key }}
    - shell: bash
      run: '"$GITHUB_ACTION_PATH/install" build'
    # Saved now, and not at the job's end, when tests could have replaced it.
    - if: steps.cache.outputs.cache-hit != 'true' && steps.source.outputs.may-save == 'true'
      uses: actions/cache/save@v6
      with:
        path: .harness-bin
        key: ${{ steps.source.outputs.key }}
    - shell: bash
      run: '"$GITHUB_ACTION_PATH/install" place'
