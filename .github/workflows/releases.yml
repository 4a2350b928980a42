name: Engine releases

# The short contract on the releases that ci.yml does not install. A name with no version is the newest release.
on:
  push:
    branches: [main]
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  contract:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        release: [vllm==0.34.0, vllm==0.35.0, vllm, sglang==0.5.23, sglang, transformers]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: scripts/test-engines --release "${{ matrix.release }}"
