# Upload with `buildkite-agent pipeline upload ci/buildkite.yml`. Settings: docs/ci.md.
steps:
  - label: cpu lane
    key: cpu
    command: ci/docker.sh cpu --serve
    agents:
      queue: ${MOEPAD_CPU_QUEUE:-default}
    timeout_in_minutes: 45
    artifact_paths: reports/*
    # A retry would hide a NaN that comes and goes.
    retry: &never
      automatic: false
      manual: false

  - label: native lane
    key: native
    if: build.pull_request.repository.fork != true && "${MOEPAD_SKIP_LANES:-}" !~ /native/
    command: ci/docker.sh native --serve
    agents:
      queue: ${MOEPAD_NATIVE_QUEUE:-gpu}
    timeout_in_minutes: 180
    artifact_paths: reports/*
    retry: *never

  - label: B200 lane
    key: b200
    if: build.pull_request.repository.fork != true && "${MOEPAD_SKIP_LANES:-}" !~ /b200/
    command: ci/docker.sh b200 --serve
    agents:
      queue: ${MOEPAD_B200_QUEUE:-b200}
    timeout_in_minutes: 240
    artifact_paths: reports/*
    retry: *never

  - label: MI355X lane
    key: mi355x
    if: build.pull_request.repository.fork != true && "${MOEPAD_SKIP_LANES:-}" !~ /mi355x/
    command: ci/docker.sh mi355x --serve
    agents:
      queue: ${MOEPAD_MI355X_QUEUE:-amd_mi355_8}
    timeout_in_minutes: 240
    artifact_paths: reports/*
    retry: *never

  - label: summary
    depends_on: [cpu, native, b200, mi355x]
    allow_dependency_failure: true
    command: |
      set -o pipefail
      buildkite-agent artifact download 'reports/*.json' . || true
      ci/summary.sh | buildkite-agent annotate --context moepad
    agents:
      queue: ${MOEPAD_CPU_QUEUE:-default}
    timeout_in_minutes: 10
    retry: *never

  - label: "nightly image: {{matrix}}"
    key: nightly
    if: build.source == "schedule"
    command: MOEPAD_NIGHTLY=1 MOEPAD_CPU_VENDOR={{matrix}} ci/docker.sh cpu --serve
    matrix: [nvidia, amd]
    agents:
      queue: ${MOEPAD_CPU_QUEUE:-default}
    timeout_in_minutes: 60
    artifact_paths: reports/*/*
    retry: *never

  - label: every vLLM release
    key: sweep
    if: build.source == "schedule"
    command: make sweep ARGS="--newest --serve"
    agents:
      queue: ${MOEPAD_CPU_QUEUE:-default}
    timeout_in_minutes: 240
    artifact_paths: [.sweep/reports/*, docs/results/releases.md]
    retry: *never
