# The merge gate, for any repository to call. docs/harness/reference/merge-gate.md explains it.
name: Gate

on:
  workflow_call:
    inputs:
      config:
        description: The config, if it is not harness.toml or ci/harness.toml.
        type: string
        default: ""
      submodules:
        description: Whether stage jobs check them out. `false`, `true` or `recursive`.
        type: string
        default: "false"
      timeout-minutes:
        description: The limit for a stage job.
        type: number
        default: 120
      chat:
        description: The webhook's service. `slack` or `teams`.
        type: string
        default: slack
    secrets:
      webhook:
        description: Where post-merge verdicts go.
        required: false

env:
  GATE_CONFIG: ${{ inputs.config }}

jobs:
  plan:
    # This only saves a runner. `harness plan` decides what is a command, and who may give it.
    if: >-
      (github.event.action != 'edited' || github.event.changes.base) &&
      (github.event_name != 'issue_comment' ||
      github.event.issue.pull_request && contains(github.event.comment.body, '/bot'))
    runs-on: ubuntu-latest
    # A rate limit can last an hour.
    timeout-minutes: 90
    permissions:
      actions: write
      contents: read
      pull-requests: write
      statuses: write
    # A stage job can replace any artifact of the run, but not these.
    outputs:
      plan: ${{ steps.plan.outputs.plan }}
      action: ${{ steps.plan.outputs.action }}
      commit: ${{ steps.plan.outputs.commit }}
      base: ${{ steps.plan.outputs.base }}
      merge: ${{ steps.plan.outputs.merge }}
      source-run: ${{ steps.plan.outputs.source-run }}
      base-run: ${{ steps.plan.outputs.base-run }}
      runners: ${{ steps.plan.outputs.runners }}
    steps:
      - uses: $/action
      # Before a merge, the default branch defines the stages. In the merge queue, the changes
      # ahead of this one apply too.
      - uses: actions/checkout@v7
        with:
          ref: >-
            ${{ github.event.merge_group.base_sha || (github.event.pull_request || github.event.issue)
            && github.event.repository.default_branch || '' }}
          path: source
          persist-credentials: false
      - id: plan
        working-directory: source
        run: python3 "$HARNESS_ACTION/plan.py"
        env:
          GH_TOKEN: ${{ github.token }}

  # Caches the harness for the stages' runners, since stage jobs may not save caches.
  install:
    needs: plan
    if: needs.plan.outputs.runners
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.runners) }}
    runs-on: ${{ matrix.runs_on }}
    timeout-minutes: 30
    permissions:
      contents: read
    steps:
      - uses: $/action

  # The only job that runs the change's code.
  stage:
    name: ${{ matrix.name }}
    needs: plan
    if: needs.plan.outputs.action == 'run'
    strategy:
      fail-fast: ${{ fromJSON(needs.plan.outputs.plan).fail_fast }}
      matrix: ${{ fromJSON(needs.plan.outputs.plan).matrix }}
    runs-on: ${{ matrix.runs_on }}
    timeout-minutes: ${{ inputs.timeout-minutes }}
    # Or else a test could save the binary that jobs with write tokens run.
    cache-mode: read
    permissions:
      contents: read
    steps:
      - uses: $/action
      - uses: actions/cache/restore@v6
        with:
          path: history
          key: harness-history-latest
          restore-keys: harness-history-
      # A plan runs a fork's commit only if that has its approval.
      - uses: actions/checkout@v7
        with:
          ref: ${{ needs.plan.outputs.commit }}
          path: source
          submodules: ${{ inputs.submodules }}
          persist-credentials: false
          allow-unsafe-pr-checkout: true
      # Fetches the git history that the merge needs. The submodules stay shallow.
      - if: needs.plan.outputs.merge
        uses: actions/checkout@v7
        with:
          ref: ${{ needs.plan.outputs.commit }}
          path: source
          fetch-depth: 0
          persist-credentials: false
          allow-unsafe-pr-checkout: true
      - if: needs.plan.outputs.merge
        working-directory: source
        run: '"$HARNESS_ACTION/merge" checkout "$BASE" "$MERGE"'
        env:
          BASE: ${{ needs.plan.outputs.base }}
          MERGE: ${{ needs.plan.outputs.merge }}
          GATE_SUBMODULES: ${{ inputs.submodules }}
      - working-directory: source
        run: exec "$HARNESS_ACTION/stage" "$GATE_COMMAND" "$GATE_STAGE" "$GATE_SHARD"
        env:
          GATE_COMMAND: ${{ matrix.command }}
          GATE_STAGE: ${{ matrix.stage }}
          GATE_SHARD: ${{ matrix.shard }}
      - if: always()
        uses: actions/upload-artifact@v7
        with:
          name: harness-run-${{ matrix.name }}
          path: ${{ runner.temp }}/harness-run
          if-no-files-found: ignore
          overwrite: true

  gate:
    needs: [plan, stage]
    # A cancelled run leaves the check pending.
    if: ${{ !cancelled() && needs.plan.result == 'success' && needs.plan.outputs.action }}
    runs-on: ubuntu-latest
    timeout-minutes: 90
    permissions:
      actions: read
      contents: read
      pull-requests: write
      statuses: write
    outputs:
      recorded: ${{ steps.judge.outputs.recorded }}
    steps:
      - uses: $/action
      - uses: actions/cache/restore@v6
        with:
          path: history
          key: harness-history-latest
          restore-keys: harness-history-
      # The change is only read here.
      - uses: actions/checkout@v7
        with:
          ref: ${{ needs.plan.outputs.commit }}
          path: source
          fetch-depth: 0
          persist-credentials: false
          allow-unsafe-pr-checkout: true
      - if: needs.plan.outputs.merge
        working-directory: source
        run: '"$HARNESS_ACTION/merge" checkout "$BASE" "$MERGE"'
        env:
          BASE: ${{ needs.plan.outputs.base }}
          MERGE: ${{ needs.plan.outputs.merge }}
      # Not by actions/download-artifact, which does not wait for a rate limit to end.
      - run: python3 "$HARNESS_ACTION/download.py"
        env:
          SOURCE_RUN: ${{ needs.plan.outputs.source-run }}
          BASE_RUN: ${{ needs.plan.outputs.base-run }}
          GH_TOKEN: ${{ github.token }}
      - id: judge
        working-directory: source
        run: python3 "$HARNESS_ACTION/judge.py"
        env:
          PLAN: ${{ needs.plan.outputs.plan }}
          CHAT: ${{ inputs.chat }}
          HARNESS_WEBHOOK: >-
            ${{ !(github.event.pull_request || github.event.issue || github.event.merge_group)
            && secrets.webhook || '' }}
      - uses: actions/upload-artifact@v7
        with:
          name: ${{ steps.judge.outputs.recorded && 'harness-post-merge' || 'harness-report' }}
          path: ${{ runner.temp }}/harness-report
          if-no-files-found: ignore
          overwrite: true
      - if: ${{ !cancelled() }}
        run: python3 "$HARNESS_ACTION/publish.py"
        env:
          PLAN: ${{ needs.plan.outputs.plan }}
          CODE: ${{ steps.judge.outputs.code }}
          STAGE_JOBS: ${{ needs.stage.result }}
          GH_TOKEN: ${{ github.token }}

  history:
    needs: gate
    if: ${{ !cancelled() && needs.gate.outputs.recorded }}
    runs-on: ubuntu-latest
    timeout-minutes: 90
    permissions:
      actions: read
      contents: read
    steps:
      - uses: $/action
      - uses: actions/cache/restore@v6
        with:
          path: history
          key: harness-history-latest
          restore-keys: harness-history-
      - id: history
        run: python3 "$HARNESS_ACTION/history.py"
        env:
          GH_TOKEN: ${{ github.token }}
      - uses: actions/cache/save@v6
        with:
          path: history
          key: harness-history-${{ github.run_id }}-${{ github.run_attempt }}
      - if: steps.history.outputs.back-up
        uses: actions/upload-artifact@v7
        with:
          name: harness-history
          path: history
          overwrite: true
