#!/usr/bin/env bash
# Prints the lanes' reports as one Markdown table. Needs Python, not vLLM.
set -euo pipefail
cd "$(dirname "$0")/.."
shopt -s nullglob
reports=(reports/*.json)
if ((${#reports[@]} == 0)); then
  echo "No lane produced a report."
  exit 3
fi
"${MOEPAD_PYTHON:-python3}" -B -m moepad report "${reports[@]}"
