"""Checkpoints saved with `save_sharded_state` hold each rank's tensors, but not which columns.

So a rank with resharded layers saves a record beside them, and reads it before it builds them.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

from moepad.shared import ledger
from moepad.shared.fix import Function, Patch
from moepad.shared.protocols import MoEConfig
from moepad.shared.state import state_of

LOADER = "vllm.model_executor.model_loader.sharded_state_loader"
SCHEMA = 1


class Held(NamedTuple):
    """What one rank holds of one layer."""

    start: int
    stop: int
    width: int
    own_width: bool


def held_by(config: MoEConfig) -> Held:
    state = state_of(config)
    assert state.share is not None
    columns, width = state.share.columns, config.intermediate_size_per_partition
    return Held(columns.start, columns.stop, width, state.own_width)


def _file_name() -> str:
    from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank

    pp, tp = get_pp_group().rank_in_group, get_tensor_model_parallel_rank()
    return f"moepad-pp-{pp}-tp-{tp}.json"


def read_record() -> dict[str, Held]:
    """By layer. Empty if the checkpoint has none for this rank."""
    from vllm.config import get_current_vllm_config
    from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

    model, name = get_current_vllm_config().model_config, _file_name()
    try:
        if Path(model.model).is_dir():
            folders = (getattr(model, "model_weights", "") or model.model, model.model)
            path = next((p for p in (Path(f, name) for f in folders) if p.exists()), None)
            record = json.loads(path.read_bytes()) if path else None
        else:
            record = get_hf_file_to_dict(name, model.model, model.revision)
        if record is None:
            return {}
        if record["schema"] != SCHEMA:
            raise ValueError(f"its schema is {record['schema']}, so it needs a newer vllm-moepad")
        return {layer: Held(**held) for layer, held in record["layers"].items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ledger.RefusedError(
            f"moepad: cannot read {name}, which says what the saved shards hold: {error}"
        ) from None


def _wrap_save(original: Function) -> Function:
    def save_model(model: Any, path: str, *args: Any, **kwargs: Any) -> Any:
        result = original(model, path, *args, **kwargs)
        layers = {
            layer.layer_name: held_by(layer.moe_config)._asdict()
            for layer in model.modules()
            if hasattr(layer, "_load_w2") and state_of(layer.moe_config).resharded_by
        }
        record = Path(path, _file_name())
        if layers:
            record.write_text(json.dumps({"schema": SCHEMA, "layers": layers}, indent=1))
        else:  # one from an earlier save would describe other tensors
            record.unlink(missing_ok=True)
        return result

    return save_model


SAVE = Patch(LOADER, "ShardedStateLoader.save_model", _wrap_save, ("model", "path"), optional=True)
