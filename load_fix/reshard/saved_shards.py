"""Checkpoints saved with `save_sharded_state` hold each rank's tensors, but not which columns,
nor for which kernel they have been converted.

So a rank with routed experts saves a record beside them, and reads it before it builds its layers.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar

from moepad.shared import fix_log
from moepad.shared.fix import Function, Patch
from moepad.shared.formats import Encoding
from moepad.shared.kernels import kernel_of
from moepad.shared.layers import backend_of, load_format, logical_intermediate, routed_layers
from moepad.shared.protocols import MoEConfig, RoutedExperts
from moepad.shared.settings import Settings, Widths
from moepad.shared.state import state_of

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")
LOADER = "vllm.model_executor.model_loader.sharded_state_loader"
SCHEMA = 1
_LARGEST_FILLER = 1
"""The byte of a padded scale is 0, or 1 in Quark's layers."""


class Held(NamedTuple):
    """What one rank holds of one layer."""

    start: int
    stop: int
    width: int
    own_width: bool
    finer: int = 1
    """Left out of a record where it is 1, so that earlier releases can read that."""


def held_by(config: MoEConfig) -> Held:
    state = state_of(config)
    assert state.share is not None
    columns, width = state.share.columns, config.intermediate_size_per_partition
    return Held(columns.start, columns.stop, width, state.own_width, state.finer)


def _file_name() -> str:
    from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank

    pp, tp = get_pp_group().rank_in_group, get_tensor_model_parallel_rank()
    return f"moepad-pp-{pp}-tp-{tp}.json"


@cache
def _from_the_hub(name: str, model: str, revision: str | None) -> Any:
    """Every resharded layer wants the record, and the Hub is asked for it only once."""
    from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

    return get_hf_file_to_dict(name, model, revision)


def _read(part: Callable[[dict[str, Any]], dict[str, T]]) -> dict[str, T]:
    """A part of this rank's record, by layer. Empty if the checkpoint has none."""
    from vllm.config import get_current_vllm_config

    model, name = get_current_vllm_config().model_config, _file_name()
    try:
        if Path(model.model).is_dir():
            folders = (getattr(model, "model_weights", "") or model.model, model.model)
            path = next((p for p in (Path(f, name) for f in folders) if p.exists()), None)
            record = json.loads(path.read_bytes()) if path else None
        else:
            record = _from_the_hub(name, model.model, model.revision)
        if record is None:
            return {}
        if record["schema"] != SCHEMA:
            raise ValueError(f"its schema is {record['schema']}, so it needs a newer vllm-moepad")
        return part(record)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise fix_log.RefusedError(
            f"moepad: cannot read {name}, which says what the saved shards hold: {error}"
        ) from None


def read_record() -> dict[str, Held]:
    """What this rank saved of each resharded layer."""
    return _read(lambda record: {name: Held(**held) for name, held in record["layers"].items()})


def read_kernels() -> dict[str, str]:
    """What `converted_for` said of each layer as it was saved. A record may lack that part."""
    return _read(lambda record: {name: str(k) for name, k in record.get("kernels", {}).items()})


def converted_for(layer: RoutedExperts) -> str:
    """The kernel that the layer's weights have been converted for, if they have."""
    built = getattr(layer.quant_method, "moe_kernel", None)
    return kernel_of(layer.quant_method, backend_of(layer)).name if built else ""


def copies_saved_tensors() -> bool:
    """Whether the loader copies each rank's tensors whole, as some engine once held them."""
    return any(word in load_format() for word in ("sharded", "tensorizer"))


def follows_record() -> bool:
    """Then the plan is the one that the shards were saved with, whatever `fast` would do today."""
    return "sharded" in load_format()


def need_equal_widths() -> bool:
    """Saved tensors must be loaded into layers like those that they were saved from."""
    if not copies_saved_tensors():
        return False
    if record := read_record():
        return not any(each.own_width for each in record.values())
    return Settings.from_env().widths is Widths.AUTO


def _refuse(fix_id: str, name: str, evidence: str) -> NoReturn:
    raise fix_log.RefusedError(
        f"moepad: {fix_id}: the saved shards do not hold the columns that {name} needs: "
        f"{evidence}. They were saved without the plugin, or with other settings of it, or their "
        "moepad-*.json files are missing. Save them again from the original checkpoint."
    )


def _columns_in_use(layer: RoutedExperts, group: int) -> float:
    """Of FP4 weights, by counting their scales, which holds however a backend has shuffled them."""
    import torch

    config = layer.moe_config
    scales = dict(layer.named_parameters(recurse=False))["w13_weight_scale"].detach()
    used = sum(int((each.view(torch.uint8) > _LARGEST_FILLER).sum()) for each in scales)
    rows = config.num_local_experts * (1 + config.is_act_and_mul)
    return used / rows / (config.hidden_dim_unpadded // group)


def require_match(layer: RoutedExperts, encoding: Encoding, record: dict[str, Held]) -> None:
    """Without a record, stock's shards are told from ours by their shapes, or by FP4's scales."""
    config, name = layer.moe_config, layer.layer_name
    fix_id, held = state_of(config).resharded_by, held_by(config)
    live, even = held.stop - held.start, logical_intermediate(config) / config.tp_size
    if name in record:
        saved = record[name]
        if saved._replace(own_width=held.own_width) != held:
            groups = (
                f" in groups of {encoding.group // saved.finer}"
                if saved.finer != held.finer
                else ""
            )
            _refuse(fix_id, name, f"this rank saved columns {saved.start} to {saved.stop}{groups}")
    elif live != even and encoding.values == "fp4":
        found = _columns_in_use(layer, encoding.group)
        if found > live or found <= even < live:
            _refuse(fix_id, name, f"this rank's has {found:g} columns, not {live}")
    elif encoding.values != "fp4" and state_of(config).fits_stock:
        _refuse(fix_id, name, "stock vLLM's have the same shapes, and no record tells them apart")


def _resharded(model: Any) -> Iterator[Any]:
    """The modules whose columns or rows a fix moved."""
    for module in model.modules():
        if state_of(module.moe_config if hasattr(module, "_load_w2") else module).resharded_by:
            yield module


@contextmanager
def each_tensor(
    loader: Any, model: Any, see: Callable[[str, "Tensor", "Tensor"], None]
) -> Iterator[None]:
    """`see` gets each saved parameter as it is read: its name, the tensor, and the model's own."""
    targets = dict(model.named_parameters(remove_duplicate=False))
    iterate = loader.iterate_over_files

    def seen(*args: Any, **kwargs: Any) -> Iterator[Any]:
        for name, saved in iterate(*args, **kwargs):
            if name in targets:
                see(name, saved, targets[name])
            yield name, saved

    loader.iterate_over_files = seen
    try:
        yield
    finally:
        loader.iterate_over_files = iterate


def _wrap_load(original: Function) -> Function:
    """vLLM would copy a narrower tensor into a corner, where gate and up rows no longer pair."""

    def load_weights(loader: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        owners = {
            id(tensor): state_of(getattr(module, "moe_config", module)).resharded_by
            for module in _resharded(model)
            for tensor in module.parameters(recurse=False)
        }
        if not owners:
            return original(loader, model, *args, **kwargs)

        def require_shape(name: str, saved: "Tensor", target: "Tensor") -> None:
            if id(target) in owners and saved.shape != target.shape:
                shapes = f"its shape is {tuple(saved.shape)}, not {tuple(target.shape)}"
                _refuse(owners[id(target)], name, shapes)

        with each_tensor(loader, model, require_shape):
            return original(loader, model, *args, **kwargs)

    return load_weights


def _wrap_save(original: Function) -> Function:
    def save_model(model: Any, path: str, *args: Any, **kwargs: Any) -> Any:
        result = original(model, path, *args, **kwargs)
        layers = {
            layer.layer_name: held_by(layer.moe_config)._asdict()
            for layer in _resharded(model)
            if hasattr(layer, "_load_w2")
        }
        for held in layers.values():
            if held["finer"] == 1:
                del held["finer"]
        record = Path(path, _file_name())
        if kernels := {each.layer_name: converted_for(each) for each in routed_layers(model)}:
            parts = {"schema": SCHEMA, "layers": layers, "kernels": kernels}
            record.write_text(json.dumps(parts, indent=1))
        else:  # one from an earlier save would describe other tensors
            record.unlink(missing_ok=True)
        return result

    return save_model


SAVING = Patch(
    LOADER, "ShardedStateLoader.save_model", _wrap_save, ("model", "path"), optional=True
)
PATCHES = (
    SAVING,
    Patch(LOADER, "ShardedStateLoader.load_weights", _wrap_load, ("self", "model"), optional=True),
)
