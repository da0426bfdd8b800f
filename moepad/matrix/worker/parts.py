"""One part of a whole model on every rank, in turn. Its reference is the same part at TP1."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from moepad.matrix import parts
from moepad.matrix.job import Observation
from moepad.matrix.oracle import checkpoint, weights
from moepad.matrix.standins import mixers
from moepad.matrix.worker import configure
from moepad.matrix.worker.turns import Turns

_TOKENS = 9


def _vocabulary(model: Any, _: torch.Tensor) -> Any:
    ids = torch.linspace(0, model.config.vocab_size - 1, _TOKENS).long()
    return model.compute_logits(model.model.embed_tokens(ids))


def _attention(model: Any, states: torch.Tensor) -> Any:
    layer = model.model.layers[0].self_attn
    layer.attn.forward = lambda *given: mixers.attention(layer.attn, *given)
    return layer(torch.arange(_TOKENS), states)


_CALLS: dict[parts.Part, Callable[[Any, torch.Tensor], Any]] = {
    "dense MLP": lambda model, states: model.model.layers[0].mlp(states),
    "vocabulary": _vocabulary,
    "attention": _attention,
    "Mamba": lambda model, states: mixers.mamba(model.model.layers[0].mixer, states),
    "vision tower": lambda model, states: model.visual.blocks[0].mlp(states),
}


def _built(part: parts.Part, tp: int, folder: Path) -> tuple[Any, Turns, list[Any]]:
    from vllm.config import CompilationConfig, set_current_vllm_config
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    checkpoint.write_config(folder, parts.CONFIGS[part])
    config = configure.vllm_config(
        configure.model_config(folder, dtype="bfloat16"),
        configure.parallel_config(tp, 1, False),
        "triton",
        0,
        compilation_config=CompilationConfig(custom_ops=["none"]),
    )
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        turns = Turns(config, torch.device("cpu"), tp)
        return config, turns, turns.each(lambda _: initialize_model(config))


def _load(model: Any, whole: Any, vocab: int) -> None:
    """Seeded tensors in the shapes of the `whole` model, through each parameter's own loader."""
    from vllm.model_executor.model_loader.weight_utils import default_weight_loader

    own = dict(model.named_parameters())
    for name, like in whole.named_parameters():
        if ".experts." not in name:
            rows = vocab if "embed_tokens" in name or "lm_head" in name else len(like)
            spread = like.shape[-1] ** -0.5 if like.ndim > 1 else 0.5
            seed = zlib.crc32(name.encode())
            tensor = weights.normal(rows, *like.shape[1:], seed=seed, std=spread)
            getattr(own[name], "weight_loader", default_weight_loader)(own[name], tensor)


def run(part: parts.Part, tp: int, folder: Path, seen: Observation) -> Any:
    """The first rank's output, as a float32 NumPy array."""
    from vllm.config import set_current_vllm_config
    from vllm.forward_context import set_forward_context

    [whole] = _built(part, 1, folder)[2]
    seen.stage = "build"
    config, turns, models = _built(part, tp, folder)
    seen.stage, seen.kernel = "load", part
    states = weights.normal(_TOKENS, config.model_config.get_hidden_size(), seed=0)

    def call(rank: int) -> Any:
        with set_forward_context(None, config):
            return _CALLS[part](models[rank], states)

    with set_current_vllm_config(config):
        turns.each(lambda rank: _load(models[rank], whole, config.model_config.get_vocab_size()))
        seen.stage = "run"
        return turns.together(call)[0].float().numpy()
