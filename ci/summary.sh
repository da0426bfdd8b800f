#!/usr/bin/env bash
# Prints the lanes' reports as one Markdown table. Needs Python, not vLLM.
set -euo pipefail
cd "$(dirname "$0")/.."
if [[ -n ${MOEPAD_SKIP_LANES:-} ]]; then
  printf '**Left out by MOEPAD_SKIP_LANES, and so not tested:** %s\n\n' "$MOEPAD_SKIP_LANES"
fi
shopt -s nullglob
reports=(reports/*.json)
if ((${#reports[@]} == 0)); then
  echo "No lane produced a report."
  exit 3
fi
"${MOEPAD_PYTHON:-python3}" -B -m moepad report "${reports[@]}"
