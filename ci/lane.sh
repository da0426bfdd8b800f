#!/usr/bin/env bash
# Inside a vLLM image: install this checkout, run one lane of the matrix, and write its reports.
# A lane with real kernels also runs the tests that need a GPU.
# Usage: ci/lane.sh LANE [more arguments for `moepad verify`]
set -euo pipefail

lane=${1:?usage: ci/lane.sh cpu|gpu|native|b200|mi355x [arguments for moepad verify]}
shift
python=${MOEPAD_PYTHON:-python3}
reports=${MOEPAD_REPORTS:-reports}
checkout=$(cd "$(dirname "$0")/.." && pwd)

if [[ ${MOEPAD_INSTALL:-1} == 1 ]]; then
  # From a copy: the build writes beside the source, and the checkout is mounted read-only.
  copy=$(mktemp -d)
  trap 'rm -rf "$copy"' EXIT
  tar -C "$checkout" --exclude='./.*' --exclude=./build --exclude=./reports -cf - . |
    tar -C "$copy" -xf -
  "$python" -m pip install --quiet "${copy}[test]"
fi

if [[ -n ${MOEPAD_KERNELS:-} ]]; then
  settings=$("$python" "$checkout/ci/kernel_cache.py" "$MOEPAD_KERNELS")
  while IFS= read -r setting; do export "${setting?}"; done <<<"$settings"
fi

mkdir -p "$reports"
rm -f "$reports/$lane"{.json,.xml,.md,-tests.xml}
code=0
"$python" -m moepad verify --lane "$lane" --output "$reports/$lane.json" \
  --junit "$reports/$lane.xml" "$@" || code=$?
if [[ -s $reports/$lane.json ]]; then
  "$python" -m moepad report "$reports/$lane.json" >"$reports/$lane.md" || true
fi
if [[ $lane =~ ^(native|b200|mi355x)$ ]]; then
  "$python" -B -m pytest "$checkout/tests" -m gpu --lane "$lane" -p no:cacheprovider \
    --junitxml "$reports/$lane-tests.xml" || code=1
fi
exit "$code"
