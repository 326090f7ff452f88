name: Pull request

# No `concurrency`: with it, anybody's comment could cancel a run. The plan job stops obsolete ones.
on:
  pull_request_target:
    types: [opened, synchronize, reopened, edited, labeled, closed]
  issue_comment:
    types: [created]
  merge_group:

jobs:
  harness:
    uses: ./.github/workflows/gate.yml
    permissions:
      actions: write
      contents: read
      pull-requests: write
      statuses: write
