# Copy to .github/workflows/. Settings: docs/ci.md.
# Nothing here retries: that would hide a NaN that comes and goes.
name: moepad

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 1" # every release
    - cron: "43 5 * * *" # the nightly images, on every lane
  workflow_dispatch:

permissions:
  contents: read

env:
  MOEPAD_CUDA_IMAGE: ${{ vars.MOEPAD_CUDA_IMAGE }}
  MOEPAD_ROCM_IMAGE: ${{ vars.MOEPAD_ROCM_IMAGE }}
  MOEPAD_NATIVE_VENDOR: ${{ vars.MOEPAD_NATIVE_VENDOR }}
  MOEPAD_CACHE: ${{ vars.MOEPAD_CACHE }}
  MOEPAD_SKIP_LANES: ${{ vars.MOEPAD_SKIP_LANES }}
  MOEPAD_CUDA_NIGHTLY: ${{ vars.MOEPAD_CUDA_NIGHTLY }}
  MOEPAD_ROCM_NIGHTLY: ${{ vars.MOEPAD_ROCM_NIGHTLY }}
  MOEPAD_NIGHTLY: ${{ github.event.schedule == '43 5 * * *' && '1' || '' }}

jobs:
  cpu:
    name: cpu lane
    runs-on: ${{ vars.MOEPAD_CPU_RUNNER || 'ubuntu-latest' }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: ci/docker.sh cpu --serve
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: lane-cpu
          path: reports/

  native:
    name: native lane
    if: >-
      !contains(vars.MOEPAD_SKIP_LANES, 'native') &&
      (github.event_name != 'pull_request' ||
      github.event.pull_request.head.repo.full_name == github.repository)
    runs-on: ${{ vars.MOEPAD_NATIVE_RUNNER || 'gpu' }}
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: ci/docker.sh native --serve
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: lane-native
          path: reports/

  b200:
    name: B200 lane
    if: >-
      !contains(vars.MOEPAD_SKIP_LANES, 'b200') &&
      (github.event_name != 'pull_request' ||
      github.event.pull_request.head.repo.full_name == github.repository)
    runs-on: ${{ vars.MOEPAD_B200_RUNNER || 'b200' }}
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: ci/docker.sh b200 --serve
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: lane-b200
          path: reports/

  mi355x:
    name: MI355X lane
    if: >-
      !contains(vars.MOEPAD_SKIP_LANES, 'mi355x') &&
      (github.event_name != 'pull_request' ||
      github.event.pull_request.head.repo.full_name == github.repository)
    runs-on: ${{ vars.MOEPAD_MI355X_RUNNER || 'mi355x' }}
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: ci/docker.sh mi355x --serve
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: lane-mi355x
          path: reports/

  summary:
    needs: [cpu, native, b200, mi355x]
    if: ${{ !cancelled() }}
    runs-on: ${{ vars.MOEPAD_CPU_RUNNER || 'ubuntu-latest' }}
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v7
        with:
          pattern: lane-*
          merge-multiple: true
          path: reports
      - run: ci/summary.sh >> "$GITHUB_STEP_SUMMARY"

  nightly:
    name: "nightly image: ${{ matrix.vendor }}"
    if: github.event.schedule == '43 5 * * *' || github.event_name == 'workflow_dispatch'
    runs-on: ${{ vars.MOEPAD_CPU_RUNNER || 'ubuntu-latest' }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        vendor: [nvidia, amd]
    env:
      MOEPAD_NIGHTLY: "1"
      MOEPAD_CPU_VENDOR: ${{ matrix.vendor }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: ci/docker.sh cpu --serve
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: nightly-${{ matrix.vendor }}
          path: reports/

  sweep:
    name: every vLLM release
    if: github.event.schedule == '17 3 * * 1' || github.event_name == 'workflow_dispatch'
    runs-on: ${{ vars.MOEPAD_CPU_RUNNER || 'ubuntu-latest' }}
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: make sweep ARGS="--newest --serve"
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: sweep
          include-hidden-files: true
          path: |
            .sweep/reports/
            docs/results/releases.md
