"""The small models whose MLA has a sparse indexer, in sizes that the GPU kernels take."""

import sys
from importlib.util import find_spec
from types import SimpleNamespace

SELECTED = 128
"""The tokens that the indexer selects. FlashMLA takes no fewer."""
_SPARSE = {
    "n_routed_experts": 4,
    "moe_intermediate_size": 256,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "num_key_value_heads": 8,
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "index_topk": SELECTED,
    "index_n_heads": 32,
    "index_head_dim": 128,
}
_DEEPSEEK = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
# As in GLM-5.2, a layer without an indexer takes the tokens of the one before, and so do the
# draft's later steps.
_GLM = {"qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256,
    "indexer_rope_interleave": True, "num_hidden_layers": 3, "index_topk_freq": 2,
    "index_skip_topk_offset": 1, "index_share_for_mtp_iteration": True}  # fmt: skip
_GLM_NEXT = {"qk_nope_head_dim": 256, "qk_rope_head_dim": 0, "v_head_dim": 256, "index_kpool": 4,
    "layer_types": ["linear_attention", "full_attention"], "mlp_layer_types": ["dense", "sparse"],
    "linear_attn_config": {"num_heads": 4, "head_dim": 128}, "mla_use_nope": True, "mhc": True,
    "indexer_rope_interleave": True, "num_nextn_predict_layers": 0}  # fmt: skip
_GLM_TOWER = {"vision_config": {"depth": 1, "hidden_size": 128, "intermediate_size": 256,
    "num_heads": 2, "out_hidden_size": 256, "projection_intermediate_size": 256}}  # fmt: skip

MODELS = {
    "deepseek-v3.2": ("DeepseekV32ForCausalLM", "deepseek_v32", _SPARSE | _DEEPSEEK),
    "glm-5": ("GlmMoeDsaForCausalLM", "glm_moe_dsa", _SPARSE | _GLM),
    "glm-5.3": ("Glm5NextForConditionalGeneration", "glm5_next", _SPARSE | _GLM_NEXT, _GLM_TOWER),
}


def mix_streams_in_torch():
    """GLM-5.3's kernels for its residual streams need TileLang. vLLM's own plain-torch version
    leaves out the norm, and its general one is for DeepSeek-V4.1, which mixes a layer later."""
    import torch
    from vllm.model_executor.kernels.mhc.torch import mhc_post_torch, mhc_pre_delayed_torch
    from vllm.model_executor.layers import mhc

    def before(_, residual, norm_weight, norm_eps, n_splits=1, tile_n=1, **given):
        post, combine, _, shares = mhc_pre_delayed_torch(residual, **given)
        x = (shares[..., None] * residual).sum(1).to(residual.dtype)
        return post, combine, torch.rms_norm(x, norm_weight.shape, norm_weight, norm_eps)

    def between(op, x, residual, post_layer_mix, comb_res_mix, **given):
        residual = mhc_post_torch(x, residual, post_layer_mix, comb_res_mix)
        return residual, *before(op, residual, **given)

    mhc.MHCPreOp.forward, mhc.MHCFusedPostPreOp.forward = before, between
    mhc.MHCPostOp.forward = staticmethod(mhc_post_torch)


def _never(*_, **__):
    return False


def on_a_gpu(config):
    """The settings for the model whose config has this text, if it is one of these."""
    if not ('"index_topk"' in config and '"kv_lora_rank"' in config):
        return {}
    from vllm.utils.import_utils import has_tilelang

    if not find_spec("cutlass"):  # vLLM then takes its Triton kernel for the queries
        absent = SimpleNamespace(fused_q_cutedsl=None, is_fused_q_cutedsl_supported=_never)
        sys.modules["vllm.models.deepseek_v32.nvidia.ops.fused_q_cutedsl"] = absent
    pools = "index_kpool" in config
    if pools and not has_tilelang():
        mix_streams_in_torch()
    # For a short prompt vLLM would attend densely, with FlashAttention.
    return {
        "block_size": 256 if pools else 64,  # 64 of the indexer's keys, which every DeepGEMM takes
        "attention_backend": "FLASHMLA_SPARSE",
        "attention_config": {"sparse_mla_force_mqa": True},
        "kernel_config": {"enable_jit_warmup": False},
    }
