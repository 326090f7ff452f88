name: Update the list

on:
  schedule:
    - cron: 43 6 * * 1
  workflow_dispatch:

concurrency: harness-update

jobs:
  update:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    permissions:
      actions: read
      contents: write
      pull-requests: write
    steps:
      - uses: $/action/update
