"""Run inside a rank: vLLM's own models whose checkpoints hold all experts in one tensor."""

import torch
from rank_load_paths import NEW, OLD, walk

from moepad.harness.oracle import checkpoint, weights
from moepad.matrix.worker.observe import started


def _text(spec, **more):
    return {
        "dtype": "bfloat16",
        "vocab_size": 192,
        "max_position_embeddings": 256,
        "num_hidden_layers": 1,
        "num_attention_heads": 6,
        "num_key_value_heads": 6,
        "head_dim": 64,
        "hidden_size": spec.hidden,
        "intermediate_size": 384,
        "num_experts_per_tok": 1,
        **more,
    }


def granite(spec):
    config = _text(spec, intermediate_size=spec.intermediate, num_local_experts=spec.count)
    config |= {"architectures": ["GraniteMoeForCausalLM"], "model_type": "granitemoe"}
    return config, "model.layers.0.block_sparse_moe.", "input_linear.weight output_linear.weight"


def llama_4(spec):
    config = _text(spec, intermediate_size=spec.intermediate, num_local_experts=spec.count)
    config |= {"architectures": ["Llama4ForCausalLM"], "model_type": "llama4_text"}
    return config, "model.layers.0.feed_forward.experts.", "gate_up_proj down_proj"


def gemma_4(spec):
    config = _text(spec, moe_intermediate_size=spec.intermediate, num_experts=spec.count)
    config |= {"architectures": ["Gemma4ForCausalLM"], "model_type": "gemma4_text"}
    config |= {"enable_moe_block": True, "top_k_experts": 1, "hidden_size_per_layer_input": 0}
    config |= {"global_head_dim": 64, "layer_types": ["full_attention"]}
    return config, "model.layers.0.experts.", "gate_up_proj down_proj"


def qwen3_vl(spec):
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 8, 8]}
    text = _text(spec, moe_intermediate_size=spec.intermediate, num_experts=spec.count)
    vision = {"depth": 1, "hidden_size": 192, "intermediate_size": 192, "num_heads": 3}
    vision |= {"out_hidden_size": spec.hidden, "deepstack_visual_indexes": []}
    config = {"architectures": ["Qwen3VLMoeForConditionalGeneration"], "model_type": "qwen3_vl_moe"}
    config |= {
        "text_config": text | {"rope_parameters": rope, "norm_topk_prob": True},
        "vision_config": vision,
    }
    return config, "model.language_model.layers.0.mlp.experts.", "gate_up_proj down_proj"


MODELS = {"Granite": granite, "Llama-4": llama_4, "Gemma-4": gemma_4, "Qwen3-VL": qwen3_vl}


def choose(name, spec):
    """Makes it the model that is built. Returns what gives its experts' tensors for a seed."""
    table, prefix, names = MODELS[name](spec)
    checkpoint.model_config = lambda _: {"num_attention_heads": 6} | table

    def tensors(seed):
        experts = [weights.expert(spec, index, seed) for index in range(spec.count)]
        gate_up = torch.stack([torch.cat([each.gate.dense(), each.up.dense()]) for each in experts])
        stacks = (gate_up, torch.stack([each.down.dense() for each in experts]))
        stacks = (each.mT if name in ("Llama-4", "Qwen3-VL") else each for each in stacks)
        pairs = zip(names.split(), stacks, strict=True)
        return {prefix + end: each.bfloat16().contiguous() for end, each in pairs}

    return tensors


def builder(config):
    from vllm.model_executor.model_loader.reload import record_metadata_for_reloading
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.model_executor.models import llama4

    if multimodal := config.model_config.multimodal_config:
        multimodal.language_model_only = True
    # Llama-4's shared expert is as wide as the routed ones, and is not what is tested here.
    shared = llama4.LlamaMLP
    llama4.LlamaMLP = lambda **given: shared(**given | {"disable_tp": True})

    def build():
        model = initialize_model(config)
        record_metadata_for_reloading(model)
        return model

    return build


def every_path(rank, folder, job, name, paths):
    tensors = choose(name, job.case.experts)
    with started(job, rank, folder) as (config, device):
        both = {seed: tensors(seed) for seed in (OLD, NEW)}
        return walk(job, config, device, builder(config), both.get, paths)
