"""One part of a whole model on every rank, in turn. Its reference is the same part at TP1."""

import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from moepad.guard.verdict import judge_built
from moepad.harness import configure, parts
from moepad.harness.experts import load_tensor
from moepad.harness.oracle import checkpoint, weights
from moepad.harness.spec import Case
from moepad.harness.turns import Turns
from moepad.matrix.job import Observation
from moepad.matrix.standins import mixers, triton_experts
from moepad.matrix.worker import blocks, stages
from moepad.shared.formats import FLOAT
from moepad.shared.layers import logical_intermediate, routed_layers

_CPU = torch.device("cpu")


def _whole_model(config: Any) -> Any:
    from vllm.model_executor.model_loader.utils import initialize_model

    return initialize_model(config)


class _Subject(NamedTuple):
    call: Callable[[Any, torch.Tensor], Any]
    build: Callable[[Any], Any] = _whole_model
    tokens: int = 9
    routes: bool = False
    """Whether the call runs routed experts."""
    load: Callable[[Any, int], None] | None = None
    """Gives the model's own loader the part's weights, times a sign."""


def _vocabulary(model: Any, states: torch.Tensor) -> Any:
    ids = torch.linspace(0, model.config.vocab_size - 1, len(states)).long()
    return model.compute_logits(model.model.embed_tokens(ids))


def _without_a_cache(attention: Any) -> Any:
    attention.attn.forward = lambda *given: mixers.attention(attention.attn, *given)
    return attention


def _attention(model: Any, states: torch.Tensor) -> Any:
    return _without_a_cache(model.model.layers[0].self_attn)(torch.arange(len(states)), states)


def _every_layer(model: Any, states: torch.Tensor) -> Any:
    for layer in model.model.layers:
        _without_a_cache(layer.self_attn)
    return model.model.forward(None, torch.arange(len(states)), None, states)


def _itself(block: Any, states: torch.Tensor) -> Any:
    return block(states)


def _last_mlp(model: Any, states: torch.Tensor) -> Any:
    return model.model.layers[-1].mlp(states)


def _seeded(name: str, *shape: int) -> torch.Tensor:
    spread = shape[-1] ** -0.5 if len(shape) > 1 else 0.5
    return weights.normal(*shape, seed=zlib.crc32(name.encode()), std=spread)


def _load_gpt_oss_experts(model: Any, sign: int) -> None:
    """Loads the experts through the model's own loader, in the tensors of its BF16 checkpoint."""
    text = model.config
    hidden, inner = text.hidden_size, text.intermediate_size
    shapes = {
        "gate_up_proj": (hidden, 2 * inner),
        "gate_up_proj_bias": (2 * inner,),
        "down_proj": (inner, hidden),
        "down_proj_bias": (hidden,),
    }
    model.load_weights(
        (
            f"model.layers.{layer}.mlp.experts.{name}",
            sign * _seeded(name, text.num_local_experts, *shape),
        )
        for layer in range(text.num_hidden_layers)
        for name, shape in shapes.items()
    )


def _load_experts_by_name(model: Any, sign: int) -> None:
    text = model.config
    hidden, inner = text.hidden_size, text.moe_intermediate_size
    shapes = {
        "gate_proj": (inner, hidden),
        "up_proj": (inner, hidden),
        "down_proj": (hidden, inner),
    }
    model.load_weights(
        (f"model.layers.{layer}.mlp.experts.{index}.{name}.weight", sign * _seeded(name, *shape))
        for layer in range(text.num_hidden_layers)
        for index in range(text.n_routed_experts)
        for name, shape in shapes.items()
    )


def _expert_rows(model: Any, states: torch.Tensor) -> Any:
    layer: Any = next(iter(routed_layers(model)))
    return layer.w2_weight[0, : len(states)]


def _wrap_for_lora(model: Any, config: Any) -> None:
    from vllm.v1.worker.lora_model_runner_mixin import LoRAModelRunnerMixin

    LoRAModelRunnerMixin().load_lora_model(model, config, _CPU)


def _load_sinks(model: Any, sign: int) -> None:
    text = model.config
    sinks = sign * _seeded("sinks", text.num_attention_heads)
    layers = range(text.num_hidden_layers)
    model.load_weights((f"model.layers.{layer}.self_attn.sinks", sinks) for layer in layers)


def _sinks(model: Any, states: torch.Tensor) -> Any:
    return model.model.layers[0].attn.sinks.expand(len(states), -1)


_SUBJECTS: dict[parts.Part, _Subject] = {
    "dense MLP": _Subject(lambda model, states: model.model.layers[0].mlp(states)),
    "vocabulary": _Subject(_vocabulary),
    "attention": _Subject(_attention),
    "Mamba": _Subject(lambda model, states: mixers.mamba(model.model.layers[0].mixer, states)),
    "vision tower": _Subject(lambda model, states: model.visual.blocks[0].mlp(states)),
    "shared expert": _Subject(_last_mlp, routes=True),
    "one token": _Subject(_every_layer, tokens=1, routes=True),
    "latent MoE": _Subject(_itself, blocks.LatentMoE, tokens=300, routes=True),
    "all-reduce": _Subject(_itself, blocks.AllReduceAndNorm),
    "gpt-oss in BF16": _Subject(_last_mlp, routes=True, load=_load_gpt_oss_experts),
    "gpt-oss's sinks": _Subject(_sinks, load=_load_sinks),
    "adapted projection": _Subject(_itself, blocks.AdaptedProjection),
    "adapted experts": _Subject(_expert_rows, routes=True, load=_load_experts_by_name),
    "pipeline stages": _Subject(stages.run, stages.build, routes=True),
}


def _built(case: Case, part: parts.Part, folder: Path) -> tuple[Any, Turns, list[Any]]:
    from vllm.config import CompilationConfig, set_current_vllm_config
    from vllm.utils.torch_utils import set_default_torch_dtype

    checkpoint.write_config(folder, parts.CONFIGS[part])
    config = configure.vllm_config(
        configure.model_config(folder, dtype="bfloat16"),
        configure.parallel_config(
            case.tp,
            case.dp,
            case.ep,
            all2all_backend="allgather_reducescatter",
            pipeline_parallel_size=case.pp,
        ),
        "triton",
        blocks.LORA_RANK if case.lora else 0,
        compilation_config=CompilationConfig(custom_ops=["none"]),
    )
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        turns = Turns(config, _CPU, case.tp, case.dp, pp=case.pp)
        return config, turns, turns.each(lambda _: _SUBJECTS[part].build(config))


def _load(model: Any, whole: Any, vocab: int) -> None:
    """Seeded tensors in the shapes of the `whole` model, through each parameter's own loader."""
    from vllm.model_executor.model_loader.weight_utils import default_weight_loader
    from vllm.model_executor.models.utils import is_pp_missing_parameter

    own = dict(model.named_parameters())
    for name, like in whole.named_parameters():
        if ".routed_experts." not in name and not is_pp_missing_parameter(name, model):
            rows = vocab if "embed_tokens" in name or "lm_head" in name else len(like)
            tensor = _seeded(name, rows, *like.shape[1:])
            getattr(own[name], "weight_loader", default_weight_loader)(own[name], tensor)


def _load_separate_experts(model: Any) -> None:
    for layer in routed_layers(model):
        config = layer.moe_config
        sizes = (config.hidden_dim_unpadded, logical_intermediate(config))
        for index in range(config.num_experts):
            expert = weights.seeded_expert(FLOAT, *sizes, index)
            for name, shard_id, tensor in checkpoint.expert_tensors(expert):
                load_tensor(layer, name, shard_id, index, tensor)


def _load_subject(case: Case, subject: _Subject, model: Any, config: Any) -> None:
    """A case that reloads starts from other weights, so that a lost reload shows."""
    from vllm.model_executor.model_loader import reload

    if subject.load:
        subject.load(model, -1 if case.reload else 1)
    elif subject.routes:
        _load_separate_experts(model)
    if subject.routes:
        for layer in routed_layers(model):
            layer.quant_method.process_weights_after_loading(layer)
    if subject.load and case.reload:
        if case.lora:
            _wrap_for_lora(model, config)
        reload.initialize_layerwise_reload(model)
        subject.load(model, 1)
        reload.finalize_layerwise_reload(model, config.model_config)


def run(case: Case, folder: Path, seen: Observation) -> Any:
    """The last stage's first output, as a float32 NumPy array. All DP ranks get the same tokens."""
    from vllm.config import set_current_vllm_config
    from vllm.forward_context import get_forward_context, set_forward_context
    from vllm.v1.worker.workspace import init_workspace_manager

    assert case.part is not None
    subject = _SUBJECTS[case.part]
    triton_experts.install()
    init_workspace_manager(_CPU)
    [whole] = _built(replace(case, tp=1, dp=1, pp=1, ep=False), case.part, folder)[2]
    seen.stage = "build"
    config, turns, models = _built(case, case.part, folder)
    with set_current_vllm_config(config):
        seen.guard = turns.each(lambda rank: judge_built(config, models[rank]))
    seen.stage, seen.kernel = "load", case.part
    states = weights.normal(subject.tokens, config.model_config.get_hidden_size(), seed=0)
    across = torch.full((case.dp,), subject.tokens, dtype=torch.int32) if case.dp > 1 else None

    def call(rank: int) -> Any:
        with set_forward_context(None, config, num_tokens=len(states), num_tokens_across_dp=across):
            # The runner would otherwise take the layers to be called in order, from the first.
            get_forward_context().all_moe_layers = None
            return subject.call(models[rank], states.clone())

    with set_current_vllm_config(config):
        turns.each(lambda rank: _load(models[rank], whole, config.model_config.get_vocab_size()))
        turns.each(lambda rank: _load_subject(case, subject, models[rank], config))
        seen.stage = "run"
        return turns.together(call)[0].float().numpy()
