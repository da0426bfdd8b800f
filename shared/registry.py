"""Every fix, by id. A fix is its module and its line here."""

from importlib import import_module

from moepad.shared.fix import Fix

FIX_MODULES = {
    "finalize-width": "moepad.cuda_fix.finalize_width",
    "aiter-intermediate-pad": "moepad.rocm_fix.aiter_intermediate_pad",
    "reload-padding": "moepad.load_fix.reload_padding",
    "split-quant-group": "moepad.load_fix.split_quant_group",
    "gate-up-padding": "moepad.cuda_fix.gate_up_padding",
    "lora-slice": "moepad.load_fix.lora_slice",
    "int4-w13-scales": "moepad.cuda_fix.int4_w13_scales",
    "align-shards": "moepad.load_fix.align_shards",
    "pad-dense": "moepad.load_fix.pad_dense",
    "pad-vocab": "moepad.load_fix.pad_vocab",
    "pad-heads": "moepad.load_fix.pad_heads",
    "pad-mamba-heads": "moepad.load_fix.pad_mamba_heads",
    "replicate-vision": "moepad.load_fix.replicate_vision",
    "pad-experts": "moepad.load_fix.pad_experts",
    "latent-moe-tail": "moepad.cuda_fix.latent_moe_tail",
    "aiter-all-reduce": "moepad.rocm_fix.aiter_all_reduce",
    "sequence-parallel-row": "moepad.load_fix.sequence_parallel_row",
    "gpt-oss-reload": "moepad.load_fix.gpt_oss_reload",
    "converted-shards": "moepad.load_fix.converted_shards",
    "lora-reload": "moepad.load_fix.lora_reload",
    "pipeline-partial-sums": "moepad.load_fix.pipeline_partial_sums",
}
FIX_IDS = tuple(FIX_MODULES)
# Ids of deleted fixes, which settings and commands go on accepting. docs/developing.md has
# the steps.
RETIRED_IDS: tuple[str, ...] = ()


def load_fix(fix_id: str) -> Fix:
    """The fix's record. Imports neither torch nor vLLM."""
    fix: Fix = import_module(FIX_MODULES[fix_id]).FIX
    return fix


def plugin_name(fix_id: str) -> str:
    """The entry point that installs the fix, as VLLM_PLUGINS names it."""
    return "moepad_" + FIX_MODULES[fix_id].split(".")[1].removesuffix("_fix")


def file_stem(fix_id: str) -> str:
    """Every file that belongs to this fix alone has this in its path."""
    return FIX_MODULES[fix_id].rpartition(".")[2]
