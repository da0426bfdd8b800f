"""When stock vLLM has a fault that one of the plugin's fixes is for, and when the fix mends it.

A new fix needs one function here and its line in FAULTS. Docstrings go into the reference.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

from moepad.preflight.inputs.families import GPT_OSS
from moepad.preflight.inputs.quant import GROUPS
from moepad.preflight.names import Backend, CallStyle, Method, Request, Storage
from moepad.preflight.rules.backend import overruns_refined_blocks
from moepad.preflight.rules.integers import misplaces_zero_points, overruns_halved_groups
from moepad.preflight.rules.pads import stock_pads
from moepad.preflight.rules.sizes import StockLayer, live_widths, shards_by_group
from moepad.shared.aiter_pad import hidden_live_rows, pad_fault
from moepad.shared.formats import RESTORED_KINDS
from moepad.shared.padding import Sharding, fits_whole_groups, splits_group
from moepad.shared.plan import lone_zero_points
from moepad.shared.settings import Settings

FLASHINFER = (
    Backend.FLASHINFER_TRTLLM,
    Backend.FLASHINFER_CUTLASS,
    Backend.FLASHINFER_CUTEDSL,
    Backend.FLASHINFER_CUTEDSL_BATCHED,
)
Severity = Literal["error", "warning", "note"]


class PredictedFault(NamedTuple):
    severity: Severity
    detail: str
    unmended: str = ""
    """Why the fix, though active, does not mend this case."""


ON_RELOAD = PredictedFault("warning", "only if weights are reloaded in place, as RL trainers do")


def finalize_width(layer: StockLayer, _: Settings) -> PredictedFault | None:
    """Error through 0.32: TRTLLM's modular MXFP4 x BF16 kernel, with a padded hidden size."""
    modular = layer.backend == (Backend.FLASHINFER_TRTLLM_MXFP4_BF16, CallStyle.MODULAR)
    if layer.d.release > 32 or not modular or not layer.hidden.pad:
        return None
    hidden = layer.hidden
    return PredictedFault(
        "error", f"the experts write {hidden.live} columns into a buffer of {hidden.allocated}"
    )


def aiter_intermediate_pad(layer: StockLayer, settings: Settings) -> PredictedFault | None:
    """AITER gets a pad for non-SITU MXFP4.

    An error if the pad covers live columns, or the layer is W4A16 without bias; else a warning.
    """
    pads, extent = stock_pads(layer), layer.fullest
    if pads is None or not (found := pad_fault(pads.kind, extent, pads.intermediate)):
        return None
    (certain, detail), hidden = found, hidden_live_rows(pads.intermediate, extent)
    kept = pads.fixed(extent, settings.aiter_scope) and not hidden
    unmended = "VLLM_MOEPAD_AITER_SCOPE keeps this pad" if kept else ""
    return PredictedFault("error" if certain else "warning", detail, unmended)


def reload_padding(layer: StockLayer, _: Settings) -> PredictedFault | None:
    """Warning through 0.33: weights are created with padding, which a reload leaves dirty."""
    if layer.d.release > 33 or layer.created == (layer.hidden.live, min(layer.live)):
        return None
    return ON_RELOAD


def split_quant_group(layer: StockLayer, _: Settings) -> PredictedFault | None:
    """Error: an FP4 shard is no whole number of groups.

    Where the weights are created with no room for whole groups, `align-shards` makes it.
    """
    d, room = layer.d, layer.created.intermediate
    group, size, ranks = GROUPS.get(d.quant.storage), d.model.intermediate, d.layout.shards
    if group is None or d.quant.method is Method.AT_LOAD:
        return None
    if d.aligned or shards_by_group(d) or not splits_group(size, ranks, group):
        return None
    detail = f"{size} over {ranks} ranks is {size // ranks}, no whole number of groups of {group}"
    if not fits_whole_groups(size, ranks, group, room):
        why = f"{room} columns have no room for whole groups, so it refuses before loading"
        return PredictedFault("error", detail, why)
    widths = sorted(set(live_widths(d, Sharding.BALANCED, group)), reverse=True)
    return PredictedFault("error", f"{detail}; whole groups make {' and '.join(map(str, widths))}")


def gate_up_padding(layer: StockLayer, _: Settings) -> PredictedFault | None:
    """Error through 0.28: FlashInfer pads gated NVFP4 or FP8."""
    before, after = layer.created.intermediate, layer.allocated.intermediate
    flashinfer = layer.backend.name in FLASHINFER
    if layer.d.release > 28 or not (flashinfer and layer.d.model.gated) or before == after:
        return None
    return PredictedFault(
        "error", f"{before} is padded to {after} after the up rows, not after each half"
    )


def lora_slice(layer: StockLayer, _: Settings) -> PredictedFault | None:
    """Error with `--enable-lora`: the adapter is cut at other columns than the weights.

    A warning on a padded, unsharded layer, where only fused gate/up adapters go wrong.
    """
    d = layer.d
    if not d.serve.lora:
        return None
    if d.layout.shards == 1:
        halves = d.model.gated and d.model.family is not GPT_OSS
        if not halves or layer.created.intermediate == layer.live[0]:
            return None
        return PredictedFault(
            "warning", "only if the model's adapters fuse gate and up, as Gemma-4's do"
        )
    if d.release <= 32:  # Marlin keeps the padding that it adds after loading to itself.
        step = (
            layer.created if layer.backend.name is Backend.MARLIN else layer.allocated
        ).intermediate
    elif d.release >= 34 and shards_by_group(d) and d.quant.method is Method.NATIVE:
        step = layer.live[0]
    else:
        step = d.unpadded_shard
    if step == layer.live[0]:
        return None
    return PredictedFault(
        "error", f"rank 1's adapter starts at {step}, its weights at {layer.live[0]}"
    )


def int4_w13_scales(layer: StockLayer, _: Settings) -> PredictedFault | None:
    """Error: integers on Marlin, where a rank holds a single group.

    A warning where `auto` picks Humming, since it picks Marlin if that library is missing.
    """
    d, group = layer.d, layer.d.quant.group
    if not group or layer.created.intermediate != group:
        return None
    detail = f"each rank holds one group of {group}, so Marlin's scales are misordered"
    if layer.backend.name is Backend.HUMMING and d.serve.moe_backend == Request.AUTO:
        return PredictedFault("warning", f"only if humming-kernels is not installed: {detail}")
    return PredictedFault("error", detail) if layer.backend.name is Backend.MARLIN else None


def align_shards(layer: StockLayer, _: Settings) -> PredictedFault | None:
    """Error: vLLM refuses the size, or would cut its blocks, packed words or zero points
    wrongly."""
    d = layer.d
    if d.aligned:
        return None
    if overruns_refined_blocks(d):
        return PredictedFault(
            "error", "vLLM refines the FP8 blocks, and cannot load the last, partial one"
        )
    if overruns_halved_groups(d):
        detail = f"vLLM halves the routed experts' groups of {d.quant.group}"
        return PredictedFault("error", f"{detail}, and cannot load the last, partial one")
    if lone_zero_points(d.quant.encoding, layer.built):
        return PredictedFault(
            "error", "vLLM cannot hand Humming the zero points of a rank with one group"
        )
    if misplaces_zero_points(d):
        return PredictedFault(
            "error", "the zero points are cut by the TP rank alone, and the weights by DP too"
        )
    by_row = d.quant.storage is Storage.INTEGERS and not d.quant.group
    word = d.quant.encoding.unit
    if by_row and splits_group(d.model.intermediate, d.layout.shards, word):
        return PredictedFault("error", f"a shard of {d.shard} cuts words of {word} packed weights")
    return None


def converted_shards(layer: StockLayer, _: Settings) -> PredictedFault | None:
    """Warning with `sharded_state`, on a kernel for which vLLM reorders the weights."""
    d = layer.d
    if "sharded" not in str(d.serve.other_flags.get("load-format")):
        return None
    if not layer.built.kernel.reorders(d.model.gated):
        return None
    detail = f"only if the shards were saved on {layer.backend.name} too"
    if d.quant.encoding.kind not in RESTORED_KINDS:
        return PredictedFault("warning", detail, f"it refuses such shards of {d.quant.format}")
    return PredictedFault("warning", f"{detail}; those without the plugin's record are refused")


FAULTS: dict[str, Callable[[StockLayer, Settings], PredictedFault | None]] = {
    "finalize-width": finalize_width,
    "aiter-intermediate-pad": aiter_intermediate_pad,
    "reload-padding": reload_padding,
    "split-quant-group": split_quant_group,
    "gate-up-padding": gate_up_padding,
    "lora-slice": lora_slice,
    "int4-w13-scales": int4_w13_scales,
    "align-shards": align_shards,
    "converted-shards": converted_shards,
}
