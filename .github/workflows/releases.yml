name: Engine releases

# ci.yml runs everything on the pinned releases, and the short contract on the older ones. This runs the rest.
on:
  push:
    branches: [main]
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  releases:
    runs-on: ubuntu-latest
    outputs:
      list: ${{ steps.list.outputs.list }}
    steps:
      - uses: actions/checkout@v4
      # A name with no version is the newest release, which no push is held to.
      - id: list
        env:
          NEWEST: ${{ github.event_name != 'push' && 'vllm sglang transformers' || '' }}
        run: |
          releases=$(printf '%s\n' $(grep -v '^#' scripts/engines-older.txt) $NEWEST | jq -cRn '[inputs]')
          echo "list=$releases" >> "$GITHUB_OUTPUT"

  contract:
    needs: releases
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        release: ${{ fromJSON(needs.releases.outputs.list) }}
    env:
      RELEASE: ${{ matrix.release }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: The whole contract
        run: scripts/test-engines --release "$RELEASE" tests/integrations/contract -k "${RELEASE%%=*}"
      - name: The fuzzer on its scheduler
        if: matrix.release != 'transformers'
        run: scripts/test-engines --release "$RELEASE" "tests/integrations/fuzz/test_engines_${RELEASE%%=*}.py"

  clusters:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Let the tests make their two hosts
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: KVCANARY_SLOW_TESTS=1 scripts/test-engines --with ray tests/integrations/clusters
