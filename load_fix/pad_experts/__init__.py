"""pad-experts: any number of experts on any number of expert-parallel ranks."""

from moepad.load_fix.pad_experts import adapters, layers, spares, stacked
from moepad.load_fix.reshard import updates
from moepad.shared.expert_shares import PAD_EXPERTS
from moepad.shared.fix import Fix
from moepad.shared.signs import Sign

FIX = Fix(
    id=PAD_EXPERTS,
    symptom="expert parallelism gives wrong text with no error where the ranks do not divide the "
    "experts, on FlashInfer's kernels or with LoRA; gpt-oss's loader and most all2all backends "
    "crash there",
    upstream="https://github.com/vllm-project/vllm/blob/main/vllm/model_executor/layers/fused_moe/"
    "expert_map_manager.py",
    retirement="vLLM gives every rank as many experts, or every kernel, all2all backend and loader "
    "takes a rank's experts from its map",
    signs=(
        Sign("num_experts % num_ranks == 0"),
        Sign("numExperts % epSize == 0"),
        Sign("RefusedError: moepad: pad-experts: "),
    ),
    patches=(
        *layers.PATCHES,
        *spares.PATCHES,
        *stacked.PATCHES,
        *adapters.PATCHES,
        *updates.PATCHES,
    ),
    faults=layers.faults,
)
