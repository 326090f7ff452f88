# Every stage, each night and after each merge. These runs fill the history and the binary's cache.
name: Nightly

on:
  schedule:
    - cron: 17 2 * * *
  push:
    branches: [main]
  workflow_dispatch:

jobs:
  harness:
    uses: ./.github/workflows/gate.yml
    permissions:
      actions: write
      contents: read
      pull-requests: write
      statuses: write
    secrets:
      webhook: ${{ secrets.HARNESS_WEBHOOK }}
