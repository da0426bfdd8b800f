#!/usr/bin/env bash
# On a runner: start the vendor's vLLM image with that vendor's devices, and run ci/lane.sh in it.
# Usage: ci/docker.sh LANE [more arguments for `moepad verify`]
set -euo pipefail

lane=${1:?usage: ci/docker.sh cpu|gpu|native|b200|mi355x [arguments for moepad verify]}
checkout=$(cd "$(dirname "$0")/.." && pwd)
reports=$checkout/reports
cuda_image=${MOEPAD_CUDA_IMAGE:-vllm/vllm-openai:v0.32.0}
rocm_image=${MOEPAD_ROCM_IMAGE:-vllm/vllm-openai-rocm:v0.32.0}
options=(--rm --init --shm-size 32g)

if [[ -n ${MOEPAD_NIGHTLY:-} ]]; then
  cuda_image=${MOEPAD_CUDA_NIGHTLY:-vllm/vllm-openai:nightly}
  rocm_image=${MOEPAD_ROCM_NIGHTLY:-vllm/vllm-openai-rocm:nightly}
  options+=(--pull always)
fi

image=$cuda_image
devices=$lane
if [[ $lane == native ]]; then devices=${MOEPAD_NATIVE_VENDOR:-nvidia}; fi
if [[ $lane == cpu && -n ${MOEPAD_CPU_VENDOR:-} ]]; then
  reports=$reports/$MOEPAD_CPU_VENDOR # beside the plain cpu lane's, not over them
  if [[ $MOEPAD_CPU_VENDOR == amd ]]; then image=$rocm_image; fi
fi

case $devices in
  cpu) ;;
  gpu | b200 | nvidia) options+=(--gpus all) ;;
  mi355x | amd)
    image=$rocm_image
    options+=(--device /dev/kfd --device /dev/dri --security-opt seccomp=unconfined)
    # By number: the image's groups of these names need not have the host's ids.
    for group in video render; do
      if id=$(getent group "$group" | cut -d: -f3); then options+=(--group-add "$id"); fi
    done
    ;;
  *)
    echo "ci/docker.sh: unknown lane or vendor '$devices'; lanes: cpu, gpu, native, b200, mi355x" >&2
    exit 2
    ;;
esac
# Keeps the vendors' compiled kernels and any --model between runs.
if [[ -n ${MOEPAD_CACHE:-} ]]; then
  options+=(--volume "$MOEPAD_CACHE:/root/.cache" --env MOEPAD_KERNELS=/root/.cache/moepad-kernels)
fi

mkdir -p "$reports"
exec docker run "${options[@]}" \
  --volume "$checkout:/moepad:ro" --volume "$reports:/reports" \
  --env MOEPAD_REPORTS=/reports --env HF_TOKEN \
  --entrypoint bash "$image" /moepad/ci/lane.sh "$@"
