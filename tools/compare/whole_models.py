"""Holds `moepad check`'s verdict and its weights to the whole model that vLLM builds of a config.

Each is built with the plugin, on the meta device. Import this only after `pretended_gpu.pretend`.
"""

import gc
import json
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from vllm import EngineArgs
from vllm.config import set_current_vllm_config

from moepad import cuda_fix, load_fix
from moepad.guard.dry_run.outcome import lacks_a_device
from moepad.guard.verdict import judge_built
from moepad.harness.configure import inspect_models_here
from moepad.harness.meta_build import build_model
from moepad.harness.process.groups import describe_error
from moepad.harness.turns import Turns
from moepad.preflight import Verdict, check
from moepad.preflight.inputs.files import Json
from moepad.preflight.inputs.layout import Layout
from moepad.preflight.inputs.model import text_config
from moepad.preflight.rules.memory import weights_gib
from moepad.shared import fix_log
from moepad.shared.architectures import COVERED
from moepad.shared.errors import BadInputError
from moepad.shared.judgement import CLEAN, MENDED
from moepad.shared.padding import round_up
from moepad.shared.plan import REPLICATE_VISION, WHOLE_MODEL
from moepad.shared.state import state_of
from moepad.shared.text import one_line
from tools.compare import pretended_gpu
from tools.compare.configs import architectures, supply
from tools.compare.grid import FIXTURES

FLOOR = 12
"""The fewest architectures that must build. Old releases lack some of those that are covered."""
TOLERANCE = 0.05
_LAYERS = 4
_PARTIAL_SUMS = "pipeline-partial-sums"
_COMPARED = {*WHOLE_MODEL, _PARTIAL_SUMS}
_SOME = (Layout(3), Layout(8), Layout(6, expert_parallel=True), Layout(2, 3))
_IN_STAGES = (Layout(pp=2), Layout(2, pp=3))
"""For GLM-5, which has more between its stages than others. Of two, the second has no indexer."""
_ALL = tuple(
    Layout(tp, dp, expert_parallel=ep)
    for tp, dp in ((2, 1), (3, 1), (4, 1), (6, 1), (8, 1), (16, 1), (2, 3), (1, 6))
    for ep in (False, True)
)
_FORMATS = json.loads((FIXTURES / "quantisations.json").read_text())
_PLAIN = [f"model.layers.{n}.linear_attn.in_proj_ba" for n in range(_LAYERS)]
_GATES = {"modules_to_not_convert": [*_PLAIN, "in_proj_a", "in_proj_b", "visual", "vision"]}
_QUANTISED = {
    "fp8-block": ("Qwen3Moe", "Qwen3Next", "DeepseekV3For", "DeepseekV4", "MiniMaxM2", "Llama4"),
    "awq-int4": ("Glm4Moe", "Qwen2Moe", "Mixtral", "Qwen3_5"),
    "modelopt-nvfp4": ("GlmMoeDsa",),  # which gives MLA scales for its KV cache
}
_SIZES = ("intermediate_size", "moe_intermediate_size", "moe_shared_expert_intermediate_size")


def _shortened(config: Json) -> Json:
    """The first layers and the last, with sizes that a quantiser would take."""
    text = text_config(config)
    layers, half = text.get("num_hidden_layers", 0), _LAYERS // 2
    if layers > _LAYERS:
        lists = [key for key in text if isinstance(text[key], list) and len(text[key]) == layers]
        text |= {key: text[key][:half] + text[key][-half:] for key in lists}
        text["num_hidden_layers"] = _LAYERS
        if (
            dense := text.get("mlp_layer_types", []).count("dense")
            or "first_k_dense_replace" in text
        ):
            text["first_k_dense_replace"] = int(dense)
        text.pop("per_layer_config", None)
    text |= {key: round_up(text[key], 64) for key in _SIZES if text.get(key)}
    return config


def _own_cases() -> Iterator[Json]:
    """The covered architectures at their classes' default sizes, a few layers of each."""
    for name, config in architectures(f"^({'|'.join(COVERED)})$"):
        case = {"name": name, "gpu": "h100", "config": _shortened(config)}
        for format in (each for each in _QUANTISED if name.startswith(_QUANTISED[each])):
            config["quantization_config"] = _FORMATS[format] | _GATES
        if name.startswith("GlmMoeDsa"):  # as in GLM-5.2, not every layer has an indexer
            config |= {"index_topk_freq": 2, "indexer_types": ["full", "full", "shared", "full"]}
        yield case


def _build(
    folder: Path,
    layout: Layout,
) -> tuple[float, set[str]]:
    """On the last stage's first rank: the weights' GiB, and the fixes around the experts."""
    fix_log.begin_engine()
    config = EngineArgs(
        model=str(folder),
        dtype="bfloat16",
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=128,
        max_num_batched_tokens=4096,
        tensor_parallel_size=layout.tp,
        data_parallel_size=layout.dp,
        pipeline_parallel_size=layout.pp,
        enable_expert_parallel=layout.expert_parallel,
        all2all_backend="allgather_reducescatter",
        distributed_executor_backend="mp",
    ).create_engine_config()
    meta, rank = torch.device("meta"), layout.tp * (layout.pp - 1)
    with (
        set_current_vllm_config(config),
        Turns(config, meta, layout.tp, layout.dp, pp=layout.pp).rank(rank),
    ):
        model = build_model(config, config.model_config)
        if (judgement := judge_built(config, model)).verdict not in (CLEAN, MENDED):
            raise fix_log.RefusedError(judgement.words)
    acted = {state_of(module).resharded_by for module in model.modules()}
    logged = (name for name, fix in fix_log.engine.fixes.items() if fix.layers)
    acted |= {REPLICATE_VISION, _PARTIAL_SUMS}.intersection(logged)
    gib = sum(each.nbytes for each in model.parameters()) / 2**30
    return gib, acted & _COMPARED


def _difference(folder: Path, gpu: str, layout: Layout) -> Json:
    flags = f"{layout.flags} --all2all-backend allgather_reducescatter --dtype bfloat16"
    try:  # memory is not what is compared
        report = check(folder, flags, gpu=f"{gpu} 4096GB", env={})
        verdict = report.result.verdict if report.result else report.verdict
        runs, said = verdict in (Verdict.CLEAN, Verdict.MENDED), report.summary
    except BadInputError as error:
        runs, said = False, str(error)
    try:
        gib, acted = _build(folder, layout)
    except Exception as error:
        traceback.print_exc()
        differs = runs and not lacks_a_device(error)
        return {"preflight": said, "vllm": one_line(describe_error(error))[:300]} if differs else {}
    if not runs:
        return {"preflight": said, "vllm": "it builds"}
    named = {each.id for each in report.findings} & _COMPARED
    if named != acted:
        return {"preflight": sorted(named), "vllm": sorted(acted)}
    assert report.result
    layer = report.result.aligned or report.result.layer
    if layer is None or layer.own_widths or layout.pp > 1:  # this rank may not be the fullest
        return {}
    estimate = weights_gib(report.result.d, layer._replace(allocated=layer.created))
    if abs(estimate / gib - 1) > TOLERANCE:
        return {"preflight": f"{estimate:.3f} GiB", "vllm": f"{gib:.3f} GiB"}
    return {}


def _why_not_built(case: Json, folder: Path) -> str:
    """Writes its files, with each setting that the model insists on to build on one GPU."""
    while True:
        for name in {"config", "hf_quant_config"} & case.keys():
            (folder / f"{name}.json").write_text(json.dumps(case[name]))
        try:
            _build(folder, Layout())
            return ""
        except Exception as error:
            if not supply(case["config"], getattr(error, "name", "")):
                traceback.print_exc()
                return one_line(describe_error(error))[:200]


def compare(only: str = "", census: str = "") -> Json:
    """`census` is a JSON list of models, each with a `name`, a `gpu` and a `config`."""
    inspect_models_here()
    cuda_fix.register()
    load_fix.register()
    cases = json.loads(Path(census).read_text()) if census else _own_cases()
    built, not_built = 0, {}
    disagreements: list[dict[str, Any]] = []
    for case in (each for each in cases if only in each["name"]):
        pretended_gpu.switch({"rtx3090": "a10"}.get(case["gpu"], case["gpu"]))
        with tempfile.TemporaryDirectory() as work:
            if reason := _why_not_built(case, Path(work)):
                not_built[f"{case['name']}, whole"] = reason
                continue
            built += 1
            gc.freeze()
            staged = _IN_STAGES if case["name"].startswith("GlmMoeDsa") else ()
            for layout in (*(_ALL if census else _SOME), *staged):
                if found := _difference(Path(work), case["gpu"], layout):
                    disagreements.append({"model": case["name"], "layout": layout.name, **found})
    if built < FLOOR and not (only or census):
        disagreements.append({"error": f"only {built} whole models were built", **not_built})
    return {"whole_models": built, "not_built": not_built, "disagreements": disagreements}
