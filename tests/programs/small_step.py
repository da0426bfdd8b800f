"""Step-3.5 and Step-3.7 as they are published, from what Transformers writes of Step-3.7."""

TEXT = {
    "num_attention_heads": 8,
    "num_sliding_attention_heads": 12,
    "head_dim": 128,
    "layer_types": ["full_attention", "sliding_attention"],
    "mlp_layer_types": ["dense", "sparse"],
    "sliding_window": 16,
    "n_routed_experts": 8,  # vLLM wants one for each rank
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 256,
    "share_expert_dim": 256,
    "moe_router_scaling_factor": 3.0,
    "swiglu_limits_shared": [0, 16],
    "rope_theta": [5e6, 1e4],
    "partial_rotary_factors": [0.5, 1.0],
}
TOWER = {
    "width": 128,
    "layers": 1,
    "heads": 4,
    "image_size": 56,
    "patch_size": 14,
    "mlp_ratio": 2.0,
}
_CONFIG_CLASS = """from transformers import PreTrainedConfig


class Config(PreTrainedConfig):
    model_type = "step3p7"

    def __init__(self, text_config=None, vision_config=None, **given):
        super().__init__(**given)
        self.text_config, self.vision_config = PreTrainedConfig(), PreTrainedConfig()
        vars(self.text_config).update(text_config or {})
        vars(self.vision_config).update(vision_config or {})
"""
"""vLLM 0.32 cannot read Transformers' own class, and needs the checkpoint's, which keeps the keys
as they are. So the engine needs `trust_remote_code`."""


def _text(own):
    kept = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads head_dim"
    kept += " moe_intermediate_size share_expert_dim moe_router_scaling_factor sliding_window"
    kept += " max_position_embeddings rms_norm_eps layer_types swiglu_limits_shared"
    ropes = [own["rope_parameters"][kind] for kind in own["layer_types"]]
    sparse = (str(n) for n, kind in enumerate(own["mlp_layer_types"]) if kind == "sparse")
    return {key: own[key] for key in kept.split()} | {
        "architectures": ["Step3p5ForCausalLM"],
        "model_type": "step3p5",
        "att_impl_type": "GQA",
        "num_attention_groups": own["num_key_value_heads"],
        "attention_other_setting": {
            "attention_type": "sliding_attention",
            "num_attention_heads": own["num_sliding_attention_heads"],
            "num_attention_groups": own["num_key_value_heads"],
            "head_dim": own["head_dim"],
        },
        "rope_theta": [rope["rope_theta"] for rope in ropes],
        "partial_rotary_factors": [rope["partial_rotary_factor"] for rope in ropes],
        "moe_layers_enum": ",".join(sparse),
        "moe_num_experts": own["n_routed_experts"],
        "moe_top_k": own["num_experts_per_tok"],
        "moe_router_activation": "sigmoid",
        "swiglu_limits": None,
        "tie_word_embeddings": False,
        **dict.fromkeys(("use_head_wise_attn_gate", "use_moe_router_bias", "use_moe"), True),
        **dict.fromkeys(("need_fp32_gate", "norm_expert_weight"), True),
    }


def as_step_3_5(config, tensors, folder):
    text = {name: each for name, each in tensors.items() if not name.startswith(("vis", "vit"))}
    return _text(config["text_config"]), text


def as_step_3_7(config, tensors, folder):
    (folder / "configuration.py").write_text(_CONFIG_CLASS)
    tower = TOWER | {"hidden_act": "quick_gelu", "output_dim": None, "ls_init_value": 0.1}
    tower |= dict.fromkeys(("use_abs_posemb", "use_rope2d", "use_ln_pre"), True)
    tower |= dict.fromkeys(("use_cls_token", "use_ln_post"), False)
    outer = {"model_type": "step3p7", "auto_map": {"AutoConfig": "configuration.Config"}}
    outer |= {"projector_bias": False, "image_token_id": 997, "tie_word_embeddings": False}
    return outer | {"text_config": _text(config["text_config"]), "vision_config": tower}, tensors


def mtp(text, tensors):
    """A sliding-window layer with a dense MLP. The lists for each layer go on to cover it."""
    import small_drafts as drafts

    count, text["num_nextn_predict_layers"] = text["num_hidden_layers"], 1
    for key in ("layer_types", "rope_theta", "partial_rotary_factors", "swiglu_limits_shared"):
        text[key] = [*text[key], text[key][-1]]
    own = {k: t for k, t in drafts._layer(tensors, count - 1).items() if "attn" in k or "norm" in k}
    own |= {k: t for k, t in drafts._layer(tensors, 0).items() if k.startswith("mlp.")}
    own |= drafts._norms("enorm", "hnorm", "transformer.shared_head.norm", around=0)
    own["eh_proj.weight"] = drafts._embedding_first()
    own["transformer.shared_head.output.weight"] = tensors["lm_head.weight"]
    return drafts._under(f"model.layers.{count}", own)
