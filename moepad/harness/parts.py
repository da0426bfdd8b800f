"""The small models of the cases that are about more, or other things, than the routed experts.

At its case's TP size every size divides, but for that of the case's own part.
"""

from typing import Any, Literal

Part = Literal[
    "dense MLP",
    "vocabulary",
    "attention",
    "Mamba",
    "vision tower",
    "shared expert",
    "one token",
    "latent MoE",
    "all-reduce",
    "gpt-oss in BF16",
    "gpt-oss's sinks",
    "adapted projection",
    "adapted experts",
    "pipeline stages",
]

GPT_OSS = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "sliding_window": 128,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 150000.0,
        "factor": 4.0,
        "original_max_position_embeddings": 512,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "truncate": False,
    },
}
_TEXT = {
    "dtype": "bfloat16",
    "vocab_size": 192,
    "max_position_embeddings": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "hidden_size": 256,
    "intermediate_size": 384,
    "moe_intermediate_size": 192,
    "num_experts_per_tok": 1,
}
_QWEN3 = _TEXT | {"num_experts": 4, "mlp_only_layers": [0], "norm_topk_prob": True}
_MODEL = _QWEN3 | {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe"}
_EVERY_EXPERT = {"num_experts_per_tok": 4}
"""So that rounding cannot choose others."""
_SMALL_GPT_OSS = _TEXT | _EVERY_EXPERT | GPT_OSS | {"num_local_experts": 4}
_FOUR_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 4}
_DEEPSEEK = {
    **_TEXT | _EVERY_EXPERT | _FOUR_HEADS,
    "architectures": ["DeepseekV2ForCausalLM"],
    "model_type": "deepseek_v2",
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 0,
    **dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim"), 0),  # for plain attention
}
_ROPE = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 8, 8]}
_TOWER = {"depth": 1, "hidden_size": 256, "intermediate_size": 192, "num_heads": 4}

CONFIGS: dict[Part, dict[str, Any]] = {
    "dense MLP": _MODEL | {"intermediate_size": 640},
    "vocabulary": _MODEL | {"vocab_size": 250},
    "attention": _MODEL | {"num_attention_heads": 8, "num_key_value_heads": 4},
    "Mamba": _TEXT
    | {
        "architectures": ["NemotronHForCausalLM"],
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "ME",
        "n_routed_experts": 4,
        "moe_shared_expert_intermediate_size": 192,
        "mamba_num_heads": 8,
        "mamba_head_dim": 64,
        "n_groups": 4,
        "ssm_state_size": 16,
    },
    "vision tower": {
        "architectures": ["Qwen3VLMoeForConditionalGeneration"],
        "model_type": "qwen3_vl_moe",
        "text_config": _QWEN3 | {"rope_parameters": _ROPE},
        "vision_config": _TOWER | {"out_hidden_size": 256, "deepstack_visual_indexes": []},
    },
    "shared expert": _MODEL
    | _EVERY_EXPERT
    | _FOUR_HEADS
    | {"shared_expert_intermediate_size": 192},
    "one token": _DEEPSEEK,
    "latent MoE": _MODEL | _EVERY_EXPERT,
    # vLLM fuses only at the hidden sizes that it takes an old AITER to know.
    "all-reduce": _MODEL | {"hidden_size": 512},
    "gpt-oss in BF16": _SMALL_GPT_OSS,
    "gpt-oss's sinks": _SMALL_GPT_OSS,
    "adapted projection": _MODEL | _FOUR_HEADS,
    "adapted experts": _DEEPSEEK,
    "pipeline stages": _DEEPSEEK,
}
