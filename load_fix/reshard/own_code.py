"""The models whose own code sizes or loads something by the config's number of heads."""

import copy
import functools
import inspect
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from moepad.load_fix.reshard.heads import current_plans, plans_by_mixer, slot_axis
from moepad.load_fix.reshard.linears import widening_of_vector
from moepad.load_fix.reshard.widen import loader_of
from moepad.shared.fix import Function, Patch
from moepad.shared.head_plan import HeadPlan, Mixer
from moepad.shared.padded_heads import padded_heads

if TYPE_CHECKING:
    from torch import Tensor

_MODELS = "vllm.model_executor.models"


class _HeadCount(int):
    """A padded number of heads, for a constructor that sizes them as `hidden_size // heads`."""

    head_dim: int

    def __rfloordiv__(self, _: int) -> int:
        return self.head_dim


def _wrap_deriving(original: Function) -> Function:
    signature = inspect.signature(original)

    def init(*args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        plan = current_plans().get(Mixer.ATTENTION)
        if plan:
            count = call.arguments["num_heads"] = _HeadCount(call.arguments["num_heads"])
            count.head_dim = call.arguments["hidden_size"] // plan.heads
        original(*call.args, **call.kwargs)
        for module in args[0].modules() if plan else ():
            own = vars(module)
            own |= {key: int(value) for key, value in own.items() if type(value) is _HeadCount}

    return init


def widened_sinks(
    weights: Iterable[tuple[str, "Tensor"]], plan: HeadPlan, ending: str
) -> Iterator[tuple[str, Any]]:
    """The checkpoint's tensors, with those whose names have that ending widened for this rank."""
    from vllm.distributed import get_tensor_model_parallel_rank

    axis = slot_axis(plan, get_tensor_model_parallel_rank(), plan.padded[1])
    widen = widening_of_vector(f"{plan.mixer.fix_id}: {ending}", axis, lambda: None)
    for name, tensor in weights:
        yield name, widen({"loaded_weight": tensor}) if name.endswith(ending) else tensor


def with_widened_sinks(original: Function, ending: str = "sinks") -> Function:
    """In most releases gpt-oss, MiMo-V2 and DFlash slice their sinks themselves, with no loader."""

    def load_weights(
        model: Any, weights: Iterable[tuple[str, "Tensor"]], *args: Any, **kwargs: Any
    ) -> Any:
        plans = plans_by_mixer(model.config)
        plan = plans.get(Mixer.SLIDING_ATTENTION) or plans.get(Mixer.ATTENTION)
        sinks = (each for name, each in model.named_parameters() if name.endswith(ending))
        # A reload gives a loader to every parameter, but only this fix's is wrapped.
        if not plan or any(hasattr(loader_of(each), "__wrapped__") for each in sinks):
            return original(model, weights, *args, **kwargs)
        return original(model, widened_sinks(weights, plan, ending), *args, **kwargs)

    return load_weights


def with_checkpoints_heads(original: Function) -> Function:
    """For a method that permutes the checkpoint's q and k head by head, as for Mistral's format."""

    def permute(model: Any, *args: Any, **kwargs: Any) -> Any:
        if given := padded_heads(vars(model.config)).given:
            model, config = copy.copy(model), copy.copy(model.config)
            vars(config).update({key: count for key, count in given.items() if count})
            model.config = config
        return original(model, *args, **kwargs)

    return permute


_deriving = functools.partial(
    Patch, wrap=_wrap_deriving, reads=("self", "hidden_size", "num_heads"), optional=True
)
PATCHES = (
    _deriving(f"{_MODELS}.granitemoe", "GraniteMoeAttention.__init__"),
    _deriving(f"{_MODELS}.qwen2_moe", "Qwen2MoeAttention.__init__"),
    _deriving(f"{_MODELS}.qwen2", "Qwen2Attention.__init__"),
    Patch(
        f"{_MODELS}.mistral",
        "MistralForCausalLM.maybe_remap_mistral",
        with_checkpoints_heads,
        ("self",),
        True,
    ),
    Patch(
        f"{_MODELS}.gpt_oss",
        "GptOssModel.load_weights",
        with_widened_sinks,
        ("self", "weights"),
        True,
    ),
    Patch(
        f"{_MODELS}.qwen3_dflash",
        "DFlashQwen3Model.load_weights",
        functools.partial(with_widened_sinks, ending="attention_sink_bias"),
        ("self", "weights"),
        True,
    ),
)
