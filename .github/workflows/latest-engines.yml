# RDK hooks into the engines, and its extras admit their future releases. This finds out early when
# one of those breaks it.
name: latest-engines

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        engine: [sglang, vllm]
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make test-${{ matrix.engine }} SGLANG=latest VLLM=latest
