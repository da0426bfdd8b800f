"""Holds `moepad check`'s reading of each MoE architecture to the model that vLLM builds of it.

Each is built on the meta device as far as its first MoE layers: once with its config's defaults,
and once with other settings and ranks. Import this only after `pretended_gpu.pretend`.
"""

import contextlib
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from transformers import PretrainedConfig
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader.utils import get_model_architecture
from vllm.utils.torch_utils import set_default_torch_dtype

from moepad.harness.process.groups import describe_error
from moepad.preflight.errors import NotModelledError
from moepad.preflight.inputs.families import UNKNOWN, family_of
from moepad.preflight.inputs.files import Json
from moepad.preflight.inputs.gpus import resolve_gpu
from moepad.preflight.inputs.layout import Layout
from moepad.preflight.inputs.model import read_model
from moepad.preflight.inputs.serve import Serve
from moepad.preflight.names import Routing
from moepad.preflight.releases import resolve_release
from moepad.preflight.rules.at_load import deployment
from moepad.prove.configure import vllm_config
from moepad.prove.request import ProofRequest
from moepad.prove.survey import survey
from moepad.shared.errors import BadInputError
from moepad.shared.text import one_line
from tools.compare.configs import architectures, supply, varied
from tools.compare.pretended_gpu import ConvertingOnMeta

ROUTINGS = {
    "Renormalize": Routing.SOFTMAX,
    "RenormalizeNaive": Routing.SOFTMAX,
    "DeepSeekV3": Routing.GROUPED,
    "MiniMax2": Routing.SIGMOID_BIAS,
    "Sigmoid": Routing.SIGMOID,
    "SigmoidRenorm": Routing.SIGMOID,
    "DeepseekV4": Routing.DEEPSEEK_V4,
    "Llama4": Routing.LLAMA4,
}
_LAYERS, _MOST_SETTINGS = 2, 40
_GPU, _SPREAD = "b200", Layout(2, 2, expert_parallel=True)


class _Enough(BaseException):
    """Ends a build. It is no Exception, since the survey would try again after one."""


def _try(config: Json, serve: Serve, mocks: list[tuple[type, str]]) -> tuple[list[Any], list[Any]]:
    """The first layers, or else the errors."""
    built, errors, original = [], [], RoutedExperts.__init__

    def record(layer: Any, *args: Any, **kwargs: Any) -> None:
        original(layer, *args, **kwargs)
        built.append(layer)
        if len(built) == _LAYERS:
            raise _Enough

    with (
        tempfile.TemporaryDirectory() as work,
        mock.patch.object(RoutedExperts, "__init__", record),
        mock.patch("traceback.print_exc", lambda: errors.append(sys.exc_info()[1])),
        contextlib.suppress(_Enough),
    ):
        try:
            made = vllm_config(ProofRequest(config, serve), Path(work, "model"))
            get_model_architecture(made.model_config)  # some files compute as they are imported
            outer = made.model_config.hf_config
            for table in (outer, *vars(outer).values()):
                for name in (name for kind, name in mocks if type(table) is kind):
                    vars(table)[name] = mock.MagicMock()
            with (
                set_current_vllm_config(made),
                set_default_torch_dtype(torch.bfloat16),
                ConvertingOnMeta(),
            ):
                survey(made)
        except Exception as error:
            errors = errors or [error]
    return built, [] if built else errors


def _layers(config: Json, serve: Serve) -> list[Any]:
    """`config` gains each setting that the model insists on. One that we have no value for, such
    as a vision tower's, is a mock."""
    mocks: list[tuple[type, str]] = []
    for _ in range(_MOST_SETTINGS):
        built, errors = _try(config, serve, mocks)
        if not errors:
            return built
        lacking = [e for e in errors if isinstance(getattr(e, "obj", None), PretrainedConfig)]
        error = errors[-1]
        if not [each for each in lacking if supply(config, each.name)]:
            if error not in lacking or (type(error.obj), error.name) in mocks:
                break
            mocks.append((type(error.obj), error.name))
    raise LookupError(one_line(describe_error(error))[:200])


def _seen(layers: list[Any]) -> dict[str, Any]:
    if not layers:
        return {}
    layer, moe = layers[0], layers[0].moe_config
    return {
        "known": True,
        "hidden": moe.hidden_dim_unpadded,
        "sizes": sorted({each.moe_config.intermediate_size for each in layers}),
        "experts": moe.num_experts,
        "top_k": moe.experts_per_token,
        "activation": moe.activation.value.removesuffix("_no_mul"),
        "bias": moe.has_bias,
        "clamped": layer.swiglu_limit is not None,
        "routing": ROUTINGS.get(moe.routing_method.name, Routing.OTHER),
        "sequence_parallel": moe.is_sequence_parallel,
    }


def _read(config: dict[str, Any], serve: Serve) -> dict[str, Any]:
    try:
        model = read_model(config)
    except (NotModelledError, BadInputError) as error:
        return {"unread": str(error)}
    if model is None:
        return {}
    d = deployment(model, resolve_gpu(_GPU), resolve_release(None).minor, serve)
    return {
        "known": model.family is not UNKNOWN and model.family.since <= d.release,
        "hidden": model.hidden,
        "sizes": sorted((model.intermediate, *model.other_sizes)),
        "experts": model.experts,
        "top_k": model.top_k,
        "activation": model.activation,
        "bias": model.family.bias,
        "clamped": d.clamped,
        "routing": d.routing,
        "sequence_parallel": d.sequence_parallel,
    }


def _disagreement(name: str, config: Json, layout: Layout) -> list[Json]:
    serve = Serve(layout, dtype="bfloat16", all2all_backend="allgather_reducescatter")
    seen = _seen(_layers(config, serve))
    read = _read(config, serve)
    keys = sorted(key for key in seen | read if seen.get(key) != read.get(key))
    sides = {"preflight": read, "vllm": seen}
    differences = {side: {key: facts.get(key) for key in keys} for side, facts in sides.items()}
    return [{"model": name, "gpu": _GPU, "layout": layout.name, **differences}] if keys else []


def compare(only: str = "") -> Json:
    built, not_built, disagreements = 0, {}, []
    for name, config in architectures(only):
        if family_of([], [name]).own_layer:
            not_built[name] = "`check` does not model its kernels"
            continue
        try:
            disagreements += _disagreement(name, config, Layout())
        except LookupError as error:
            not_built[name] = str(error)
            continue
        built += 1
        with contextlib.suppress(LookupError):  # some models refuse this layout
            disagreements += _disagreement(name, varied(config), _SPREAD)
    return {"architectures": built, "not_built": not_built, "disagreements": disagreements}
