"""Finds a model's MoE blocks and MLPs by watching it being built, unsharded, without data."""

import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch.nn import Module

from moepad.harness.meta_build import build_model
from moepad.harness.process.groups import describe_error
from moepad.harness.turns import Turns
from moepad.shared.errors import UndeterminedError

_MOST_LEFT_OUT = 20


@dataclass(frozen=True)
class Block:
    """One of the model's own MoE blocks, and how to build it again."""

    name: str
    build: Callable[[], Module]
    hidden: int
    intermediate: int
    has_shared_expert: bool
    model: Module | None
    """The whole model, without data, for a loader that lives there."""
    dense: bool = False
    """Whether it is a dense MLP, which has no experts."""


@dataclass
class _Found:
    experts: Module
    module: Module
    holders: list[type[Module]]
    build: Callable[[], Module]
    name: str
    hidden: int
    intermediate: int


def shared_linears(block: Module, dense: bool = False) -> tuple[Any, Any] | None:
    """The two matrices of a dense MLP, or of the block's shared expert unless that is fused."""
    from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear

    shared = [module for name, module in block.named_modules() if dense or "shared" in name]
    up, down = (
        next((module for module in shared if isinstance(module, kind)), None)
        for kind in (ColumnParallelLinear, RowParallelLinear)
    )
    return None if up is None or down is None else (up, down)


def _constructors(frames: Iterator[FrameType]) -> Iterator[tuple[Module, FrameType]]:
    for frame in frames:
        module = frame.f_locals.get("self")
        if frame.f_code.co_name == "__init__" and isinstance(module, Module):
            yield module, frame


def _with_data(value: Any) -> Any:
    """A tensor that the block was handed by its layer, such as a scale for each expert."""
    if isinstance(value, torch.Tensor) and not value.is_cuda:
        return torch.ones_like(value, device=torch.get_default_device())
    return value


def _block_under_construction(
    experts: Module,
) -> tuple[Module, list[type[Module]], Callable[[], Module]]:
    """The nearest module under construction, all those around it, and a way to build it again."""
    stack = (frame for frame, _ in traceback.walk_stack(None))
    running = [(module, frame) for module, frame in _constructors(stack) if module is not experts]
    block = running[0][0]
    # The outermost is its own class's; the others are those of its bases.
    given = inspect.getargvalues([frame for module, frame in running if module is block][-1])
    arguments = {name: given.locals[name] for name in given.args[1:]}
    arguments |= given.locals[given.keywords] if given.keywords else {}
    positional = given.locals[given.varargs] if given.varargs else ()
    holders = [type(module) for module, _ in running]
    return (
        block,
        holders,
        lambda: type(block)(
            *positional, **{name: _with_data(value) for name, value in arguments.items()}
        ),
    )


def _is_mlp(module: Module) -> bool:
    """Two projections, and at most an activation beside them."""
    holding = [child for child in module.children() if any(True for _ in child.parameters())]
    if len(holding) != 2 or not (linears := shared_linears(module, dense=True)):
        return False
    up, down = linears
    return up.output_size in (down.input_size, 2 * down.input_size) and down.bias is None


def _build(config: Any, model_config: Any, seen: list[_Found], downs: list[_Found]) -> Module:
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
    from vllm.model_executor.layers.linear import RowParallelLinear

    original, make_down = RoutedExperts.__init__, RowParallelLinear.__init__

    def watched_down(down: Any, *args: Any, **kwargs: Any) -> None:
        make_down(down, *args, **kwargs)
        name, sizes = down.prefix.rpartition(".")[0], (down.output_size, down.input_size)
        downs.append(_Found(down, *_block_under_construction(down), name, *sizes))

    def watched(
        experts: Module, layer_name: str, dtype: Any, moe: Any, *args: Any, **kwargs: Any
    ) -> None:
        block = _block_under_construction(experts)
        seen.append(_Found(experts, *block, layer_name, moe.hidden_dim, moe.intermediate_size))
        original(experts, layer_name, dtype, moe, *args, **kwargs)

    seen.clear()
    downs.clear()
    meta, parallel = torch.device("meta"), config.parallel_config
    # Sequence parallelism needs its ranks, but it comes with EP, which cuts no expert.
    sizes = (parallel.tensor_parallel_size, 2) if parallel.use_sequence_parallel_moe else (1, 1)
    with (
        mock.patch.object(RoutedExperts, "__init__", watched),
        mock.patch.object(RowParallelLinear, "__init__", watched_down),
        Turns(config, meta, *sizes).rank(0),
    ):
        model: Module = build_model(config, model_config, may_use_gpu=True)
    return model


def _leave_out(kind: type[Module], patches: ExitStack) -> None:
    """Until `patches` closes, a `kind` is empty, and has whatever its parent asks it for."""

    def anything(module: Module, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return mock.MagicMock()

    patches.enter_context(
        mock.patch.object(kind, "__init__", lambda module, *_, **__: Module.__init__(module))
    )
    patches.enter_context(mock.patch.object(kind, "__getattr__", anything))


class _Model:
    """A part that cannot be built here, such as attention without its library, is left out."""

    def __init__(self, config: Any, model_config: Any) -> None:
        self.seen: list[_Found] = []
        self._downs: list[_Found] = []
        self.whole: Module | None = None
        self.cause = ""
        self._left_out: list[type[Module]] = []
        with ExitStack() as patches:
            for _ in range(_MOST_LEFT_OUT):
                try:
                    self.whole = _build(config, model_config, self.seen, self._downs)
                    break
                except Exception as error:
                    traceback.print_exc()
                    self.cause = self.cause or describe_error(error)
                    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
                    failed = [type(module) for module, _ in _constructors(frames)]
                # Leaving out what holds a MoE block would hide the block.
                holders = {kind for each in self.seen for kind in each.holders}
                in_a_block = any(type(each.module) in failed for each in self.seen)
                if len(set(failed)) < 2 or failed[-1] in holders or in_a_block:
                    break
                self._left_out.append(failed[-1])
                _leave_out(failed[-1], patches)
        if self.cause and not self.seen:
            raise UndeterminedError(f"vLLM could not build the model: {self.cause}")
        if len({id(each.module) for each in self.seen}) < len(self.seen):
            raise UndeterminedError("this model has no MoE block that can be built by itself")

    def dense_mlps(self) -> Iterator[_Found]:
        outside = set(self.whole.modules()) if self.whole else set()
        outside -= {part for each in self.seen for part in each.module.modules()}
        return (each for each in self._downs if each.module in outside and _is_mlp(each.module))

    def rebuild(self, found: _Found) -> Module:
        """Some models keep attention in the same block. Any other part's failure is a result."""
        with ExitStack() as patches:
            for kind in self._left_out:
                if "Attention" in kind.__name__:
                    _leave_out(kind, patches)
            return found.build()


def _kind(*modules: Module) -> tuple[object, ...]:
    """Equal for modules that have the same tensors, methods and activation."""
    return tuple(
        (
            type(getattr(part, "quant_method", None)),
            *((name, p.shape, p.dtype) for name, p in part.named_parameters(recurse=False)),
            *(repr(vars(part).get(name)) for name in ("activation", "swiglu_limit")),
        )
        for part in modules
    )


def _in_a_parent(build: Callable[[], Module]) -> Module:
    """`pad-dense` acts when a layer takes its MLP in."""
    return torch.nn.ModuleList([build()])


def survey(config: Any) -> tuple[list[Block], str]:
    """One block of each kind, in the model and its draft; and why there may be more, if so."""
    configs = {"": config.model_config}
    draft = getattr(config.speculative_config, "draft_model_config", None)
    if draft is not None and draft is not config.model_config:
        configs["draft "] = draft
    blocks, kinds, incomplete = [], set[object](), ""
    for label, model_config in configs.items():
        model = _Model(config, model_config)
        if model.whole is None:
            incomplete = f"vLLM could build only part of the model: {model.cause}"
        for each in model.seen:
            linears = shared_linears(each.module)
            routed, shared = (label, *_kind(each.experts)), linears and (label, *_kind(*linears))
            new = {kind for kind in (routed, shared) if kind} - kinds
            kinds |= new
            build = partial(model.rebuild, each)
            if new:
                blocks.append(
                    Block(
                        label + each.name,
                        build,
                        each.hidden,
                        each.intermediate,
                        shared in new,
                        model.whole,
                    )
                )
        cut = model.seen and config.parallel_config.tensor_parallel_size > 1
        for each in model.dense_mlps() if cut else ():
            if (kind := (label, "dense", *_kind(*each.module.children()))) not in kinds:
                kinds.add(kind)
                build, sizes = partial(_in_a_parent, each.build), (each.hidden, each.intermediate)
                blocks.append(Block(label + each.name, build, *sizes, False, None, dense=True))
    return blocks, incomplete
