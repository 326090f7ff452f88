name: Replay

on:
  pull_request_target:
    paths: [known_failures.json]

jobs:
  replay:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    permissions:
      actions: read
      contents: read
    steps:
      - uses: $/action/replay
        with:
          recorded: fixtures/h100
