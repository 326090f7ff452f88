# The merge gate, for any repository to call. docs/ci.md explains it.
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
        description: Whose the webhook is. `slack` or `teams`.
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
      github.event_name != 'issue_comment' ||
      github.event.issue.pull_request && contains(github.event.comment.body, '/bot')
    runs-on: ubuntu-latest
    timeout-minutes: 30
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
      source-run: ${{ steps.plan.outputs.source-run }}
    steps:
      - uses: $/action
      # Before a merge, the default branch says which stages there are.
      - uses: actions/checkout@v7
        with:
          ref: >-
            ${{ (github.event.pull_request || github.event.issue || github.event.merge_group)
            && github.event.repository.default_branch || '' }}
          path: source
          persist-credentials: false
      - id: plan
        working-directory: source
        run: python3 "$HARNESS_ACTION/plan.py"
        env:
          GH_TOKEN: ${{ github.token }}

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
    timeout-minutes: 30
    permissions:
      actions: read
      contents: read
      pull-requests: write
      statuses: write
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
      - uses: actions/download-artifact@v8
        with:
          pattern: harness-run-*
          path: ${{ runner.temp }}/harness-runs
          run-id: ${{ needs.plan.outputs.source-run }}
          github-token: ${{ github.token }}
      - id: judge
        working-directory: source
        run: python3 "$HARNESS_ACTION/judge.py"
        env:
          PLAN: ${{ needs.plan.outputs.plan }}
          CHAT: ${{ inputs.chat }}
          HARNESS_WEBHOOK: >-
            ${{ !(github.event.pull_request || github.event.issue || github.event.merge_group)
            && secrets.webhook || '' }}
      - if: steps.judge.outputs.recorded
        uses: actions/cache/save@v6
        with:
          path: history
          key: harness-history-${{ github.run_id }}-${{ github.run_attempt }}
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
