"""Holds `moepad check`'s verdict and its weights to the whole model that vLLM builds of a config.

Each is built with the plugin, on the meta device. Import this only after `compare_gpu.pretend`.
"""

import gc
import json
import tempfile
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from typing import Any

import compare_gpu
import torch
from compare_configs import Json, architectures, supply
from compare_grid import FIXTURES
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.utils import get_model_architecture, initialize_model
from vllm.model_executor.models import registry
from vllm.utils.torch_utils import set_default_torch_dtype

from moepad import cuda_fix, load_fix
from moepad.matrix.process.groups import describe_error
from moepad.matrix.worker.turns import Turns
from moepad.preflight import Verdict, check
from moepad.preflight.inputs.around import COVERED
from moepad.preflight.inputs.layout import Layout
from moepad.preflight.inputs.model import text_config
from moepad.shared import fix_log
from moepad.shared.errors import BadInputError
from moepad.shared.plan import REPLICATE_VISION, WHOLE_MODEL
from moepad.shared.state import state_of
from moepad.shared.text import one_line

FLOOR = 12
"""The fewest architectures that must build. Old releases lack some of those that are covered."""
TOLERANCE = 0.05
_LAYERS = 4
_SOME = (Layout(3), Layout(8), Layout(6, expert_parallel=True), Layout(2, 3))
_ALL = tuple(
    Layout(tp, dp, expert_parallel=ep)
    for tp, dp in ((2, 1), (3, 1), (4, 1), (6, 1), (8, 1), (16, 1), (2, 3), (1, 6))
    for ep in (False, True)
)
_FORMATS = json.loads((FIXTURES / "quantisations.json").read_text())
_TAKING_TURNS = ("fp8-block", "bf16", "awq-int4")


def _shortened(config: Json) -> Json:
    text = text_config(config)
    layers = text.get("num_hidden_layers", 0)
    if layers > _LAYERS:
        lists = (key for key in text if isinstance(text[key], list) and len(text[key]) == layers)
        text |= {key: text[key][-_LAYERS:] for key in lists} | {"num_hidden_layers": _LAYERS}
        text |= {"first_k_dense_replace": 1} if text.get("first_k_dense_replace") else {}
        text.pop("per_layer_config", None)
    return config


def _own_cases(only: str) -> Iterator[Json]:
    """The covered architectures at their classes' default sizes, a few layers of each."""
    formats = dict(zip(sorted(COVERED), cycle(_TAKING_TURNS)))
    for name, config in architectures(f"^({'|'.join(COVERED)})$"):
        if only in name:
            plain = {"name": name, "gpu": "h100", "config": _shortened(config)}
            quantised = config | {"quantization_config": _FORMATS[formats[name]]}
            yield plain | {"config": quantised, "else": config}


def _build(folder: Path, layout: Layout, rank: int = 0) -> tuple[float, set[str]]:
    """The GiB of a rank's weights, and the fixes that acted on the layers around the experts."""
    fix_log.forget_effects()
    config = EngineArgs(
        model=str(folder),
        dtype="bfloat16",
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=128,
        max_num_batched_tokens=4096,
        tensor_parallel_size=layout.tp,
        data_parallel_size=layout.dp,
        enable_expert_parallel=layout.expert_parallel,
        all2all_backend="allgather_reducescatter",
        distributed_executor_backend="mp",
    ).create_engine_config()
    get_model_architecture(config.model_config)  # some files compute as they are imported
    meta = torch.device("meta")
    with (
        set_current_vllm_config(config),
        set_default_torch_dtype(torch.bfloat16),
        Turns(config, meta, layout.tp, layout.dp).rank(rank),
        meta,
        compare_gpu.OnMeta(),
    ):
        model = initialize_model(config)
    acted = {state_of(module).resharded_by for module in model.modules()}
    acted |= {REPLICATE_VISION} if fix_log.entries[REPLICATE_VISION].layers else set()
    return sum(each.nbytes for each in model.parameters()) / 2**30, acted & set(WHOLE_MODEL)


def _difference(folder: Path, gpu: str, layout: Layout) -> Json:
    flags = f"{layout.flags} --all2all-backend allgather_reducescatter --dtype bfloat16"
    try:  # memory is not what is compared
        report = check(folder, flags, gpu=f"{gpu} 4096GB", env={})
        runs, said = report.verdict in (Verdict.CLEAN, Verdict.MENDED), report.summary
    except BadInputError as error:
        runs, said = False, str(error)
    try:
        gib, acted = _build(folder, layout)
    except Exception as error:
        return {"preflight": said, "vllm": one_line(describe_error(error))[:300]} if runs else {}
    if not runs:
        return {"preflight": said, "vllm": "it builds"}
    if (named := {each.id for each in report.findings} & set(WHOLE_MODEL)) != acted:
        return {"preflight": sorted(named), "vllm": sorted(acted)}
    if abs((report.weights_gib or 0) / gib - 1) > TOLERANCE:
        return {"preflight": f"{report.weights_gib} GiB", "vllm": f"{gib} GiB"}
    return {}


def _why_not_built(case: Json, folder: Path) -> str:
    """Writes the first of the case's configs that builds on one GPU."""
    configs, reason = [case[key] for key in ("config", "else") if key in case], ""
    if "hf_quant_config" in case:
        (folder / "hf_quant_config.json").write_text(json.dumps(case["hf_quant_config"]))
    while configs:
        (folder / "config.json").write_text(json.dumps(configs[0]))
        try:
            _build(folder, Layout())
            return ""
        except Exception as error:
            reason = one_line(describe_error(error))[:200]
            if not supply(configs[0], getattr(error, "name", "")):
                del configs[0]
    return reason


def compare(only: str = "", census: Path | None = None) -> Json:
    """`census` is a JSON list of models, each with a `name`, a `gpu` and a `config`."""
    vars(registry)["_run_in_subprocess"] = lambda inspect_model: inspect_model()
    cuda_fix.register()
    load_fix.register()
    cases = json.loads(census.read_text()) if census else _own_cases(only)
    built, not_built = 0, {}
    disagreements: list[dict[str, Any]] = []
    for case in (each for each in cases if only in each["name"]):
        compare_gpu.switch({"rtx3090": "a10"}.get(case["gpu"], case["gpu"]))
        with tempfile.TemporaryDirectory() as work:
            if reason := _why_not_built(case, Path(work)):
                not_built[f"{case['name']}, whole"] = reason
                continue
            built += 1
            gc.freeze()
            for layout in _ALL if census else _SOME:
                if found := _difference(Path(work), case["gpu"], layout):
                    disagreements.append({"model": case["name"], "layout": layout.name, **found})
    if built < FLOOR and not (only or census):
        disagreements.append({"error": f"only {built} whole models were built", **not_built})
    return {"whole_models": built, "not_built": not_built, "disagreements": disagreements}
