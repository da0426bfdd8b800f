"""Pads a dense MLP or a shared expert with zero columns at its end, where TP cannot cut it.

vLLM builds the two projections one by one, and only their finished parent shows that they are an
MLP. So one that vLLM refuses is built wider for the time being. Then either both are padded, or it
is built again as it was asked for, and vLLM raises its own error.
"""

import functools
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from moepad.load_fix.reshard import features, finished, ranks
from moepad.load_fix.reshard.late_faults import late_fault
from moepad.load_fix.reshard.linears import LINEAR, cut_sizes, is_cut, is_row_parallel, widen_linear
from moepad.load_fix.reshard.mlp import why_no_mlp
from moepad.load_fix.reshard.widen import REFUSALS, refusal_in_brief
from moepad.shared import fix_log
from moepad.shared.fix import Fault, Function, ModelBuild, Patch, Stage, Step
from moepad.shared.layers import engine_setting
from moepad.shared.plan import ALIGN_SHARDS, DENSE_TILE, PAD_DENSE, dense_width
from moepad.shared.state import Axis, LayerState, remember, state_of

_CUT_BLOCK = re.compile(r"(?:divisible by weight quantization block_k =|FP8.* divisible by) (\d+)")


class _Unsettled(NamedTuple):
    """A linear layer whose share on a rank is no whole number of tiles."""

    sizes: list[int]
    build: Callable[[Any, int | None], None]
    """Builds it again at a size, or as it was asked for."""
    fault: str
    """Why stock vLLM cannot run it, if so."""
    refused: bool
    attributes: frozenset[str]
    """Those that its constructor set."""


_unsettled: "WeakKeyDictionary[Any, _Unsettled]" = WeakKeyDictionary()


def _rebuild(linear: Any, record: _Unsettled, size: int | None) -> None:
    added = {name: value for name, value in vars(linear).items() if name not in record.attributes}
    record.build(linear, size)
    vars(linear).update(added)


def _pad(pair: dict[Any, _Unsettled], name: str, fix_id: str, block: int, fault: str) -> None:
    first, record = next(iter(pair.items()))
    logical, count, rank = record.sizes[0], first.tp_size, first.tp_rank
    width = dense_width(logical, count, block)
    reason = f"TP{count} cannot cut the {logical} columns of a dense MLP or shared expert"
    if fix_id == PAD_DENSE:
        features.require_plain_server(fix_id, f"{reason} ({fault})")
    fix_log.commit(fix_id)
    axis = Axis(logical, range(logical)[rank * width :][:width], width, count, rank)
    effect = f"{reason}, so it is padded with zeros to {width} columns on each rank"
    note = ranks.when_loaded(fix_id, name, logical, axis.columns, effect)
    for linear, record in pair.items():
        _rebuild(linear, record, width * count)
        widen_linear(linear, fix_id, [axis] * len(record.sizes), note)


def _leave(records: dict[Any, _Unsettled], obstacle: str) -> None:
    for linear, record in records.items():
        if record.refused:
            _rebuild(linear, record, None)
        elif record.fault and obstacle:
            raise fix_log.RefusedError(
                f"moepad: {PAD_DENSE}: {linear.prefix}: {record.fault}, which vLLM would run "
                f"wrongly, and it cannot be padded, since {obstacle}. Use a smaller "
                "--tensor-parallel-size."
            )


def _settle(module: Any) -> None:
    children = module.children() if _unsettled else ()
    records = {child: _unsettled.pop(child) for child in children if child in _unsettled}
    faults = [record.fault for record in records.values() if record.fault]
    if not faults:
        return
    down = next(filter(is_row_parallel, records), None)
    name = next(iter(records)).prefix.rpartition(".")[0]
    block = down and _CUT_BLOCK.search(records[down].fault)
    # A shared expert's FP8 blocks belong to align-shards, which pads only as far as they need.
    fix_id, tile = (ALIGN_SHARDS, int(block[1])) if block and "share" in name else (PAD_DENSE, 0)
    if not fix_log.is_patched(fix_id):
        _leave(records, "")
    elif obstacle := why_no_mlp(module, {each: records[each].sizes for each in records}):
        _leave(records, obstacle)
    else:
        _pad(records, name, fix_id, tile or DENSE_TILE, faults[-1])


def _exchanges_its_columns(call: inspect.BoundArguments) -> bool:
    """Whether the layer takes and gives whole tensors, as the projections of MTP's input do."""
    given = call.arguments
    return bool(given.get("gather_output")) or given.get("input_is_parallel") is False


def _note_whole(linear: Any, size: int, refusal: str) -> None:
    reason = f"TP cannot cut the {size} columns of {linear.prefix}"
    features.require_plain_server(PAD_DENSE, f"{reason} ({refusal})")
    fix_log.commit(PAD_DENSE)
    remember(linear, LayerState(resharded_by=PAD_DENSE))
    effect = f"TP cannot cut a projection of {size} columns, so each rank holds all of it"
    fix_log.took_effect(PAD_DENSE, id(linear), effect)


def _wrap_init(argument: str, original: Function) -> Function:
    signature = inspect.signature(original)

    def init(linear: Any, *args: Any, **kwargs: Any) -> None:
        as_given = dict(vars(linear))
        # A layer that stacks matrices is seen in its own constructor, not in that of its base.
        stacked = argument == "output_size" and "output_sizes" in as_given
        if stacked or not features.may_pad(engine_setting("model_config")):
            original(linear, *args, **kwargs)
            return
        call = signature.bind(None, *args, **kwargs)
        asked = call.arguments[argument]
        sizes = list(asked) if isinstance(asked, Sequence) else [asked]

        def build(linear: Any, size: int | None) -> None:
            vars(linear).clear()
            vars(linear).update(as_given)
            wider = [size] * len(sizes) if isinstance(asked, Sequence) else size
            call.arguments[argument] = wider if size else asked
            original(linear, *call.args[1:], **call.kwargs)

        def is_doubtful() -> bool:
            alike = is_cut(linear) and len(set(sizes)) == 1
            return alike and sizes[0] % (DENSE_TILE * linear.tp_size) != 0

        refusal = ""
        try:
            original(linear, *args, **kwargs)
        except REFUSALS as error:
            if not is_doubtful():
                raise
            refusal = refusal_in_brief(error) or "vLLM refuses it"
        if not is_doubtful():
            return
        if refusal and _exchanges_its_columns(call) and fix_log.is_patched(PAD_DENSE):
            call.arguments["disable_tp"] = True
            build(linear, None)
            _note_whole(linear, sizes[0], refusal)
            return
        if refusal:
            try:
                build(linear, dense_width(sizes[0], linear.tp_size) * linear.tp_size)
            except REFUSALS:
                build(linear, None)  # it was not about the size
        fault = refusal or fix_log.decide(_owner(), late_fault, linear) or ""
        _unsettled[linear] = _Unsettled(sizes, build, fault, bool(refusal), frozenset(vars(linear)))
        if fault:
            finished.watch(_settle)

    return init


def _owner() -> str:
    return PAD_DENSE if fix_log.is_patched(PAD_DENSE) else ALIGN_SHARDS


def _leave_orphans(build: ModelBuild) -> None:
    """A layer whose parent was never taken in by another must not stay wider than was asked."""
    left = (each for each in build.model.modules() if each in _unsettled) if _unsettled else ()
    records = {each: _unsettled.pop(each) for each in left if not state_of(each).share}
    _leave(records, ("it is in no module of its own" if fix_log.is_patched(PAD_DENSE) else ""))


def unmended_faults(build: ModelBuild) -> Iterator[Fault]:
    """While the fix is applied, it pads or refuses each of these as it is built."""
    if fix_log.is_installed(PAD_DENSE) or not features.may_pad(build.config.model_config):
        return
    for linear in filter(is_cut, build.model.modules()):
        sizes = cut_sizes(linear)
        doubtful = len(set(sizes)) == 1 and sizes[0] % (DENSE_TILE * linear.tp_size)
        if doubtful and (fault := late_fault(linear)):
            yield Fault(f"in {linear.prefix}, {fault}", f"Use {features.UNPADDED}")


PATCHES = tuple(
    Patch(LINEAR, f"{name}.__init__", functools.partial(_wrap_init, size), ("self", size))
    for name, size in (
        ("MergedColumnParallelLinear", "output_sizes"),
        ("ColumnParallelLinear", "output_size"),
        ("RowParallelLinear", "input_size"),
    )
)
STEP = Step(Stage.MEND, _leave_orphans)
