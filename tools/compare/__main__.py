"""Compare `moepad check` with what the installed vLLM really builds. Needs no GPU.

For each point of a grid, vLLM builds the model's own MoE block on the meta device, believing in a
GPU that is not there. Its backend, sizes, refusals and AITER pads must be the preflight's,
and so must the sizes that `align-shards` then gives it. `compare_models` does every other model,
and `compare_whole` the layers around the experts.
"""

import argparse
import gc
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from moepad import cuda_fix, load_fix
from moepad.preflight.findings.advice import alternatives
from moepad.preflight.findings.aligned import ABOUT_THE_SIZE
from moepad.preflight.findings.assess import Verdict, assess
from moepad.preflight.findings.limits import LIMITS
from moepad.preflight.inputs.gpus import resolve_gpu
from moepad.preflight.inputs.layout import why_heads_unfit, why_impossible
from moepad.preflight.inputs.model import read_model
from moepad.preflight.names import CallStyle, Method, Storage
from moepad.preflight.releases import resolve_release
from moepad.preflight.rules.at_load import deployment
from moepad.preflight.rules.backend import NOT_ON_ROCM
from moepad.preflight.rules.deployment import Deployment
from moepad.preflight.rules.pads import stock_pads
from tools.compare.grid import TWINS, VENDORS, serves, variants
from tools.own_ranks import with_checkout

MODELS, WHOLE = "architectures", "whole-models"
PARTS = (*VENDORS, MODELS, WHOLE)
STOCK = {
    "VLLM_PLUGINS": "",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "HF_HUB_OFFLINE": "1",
    "FLASHINFER_NO_DOWNLOAD": "1",
    "CUDA_VISIBLE_DEVICES": "",
}


class Point(NamedTuple):
    name: str
    d: Deployment
    real: Any
    dense_too: bool


def predict(d: Deployment, dense_too: bool) -> dict[str, Any]:
    result = assess(d)
    layer = result.layer
    if layer is None and "MegaMoE needs a B200" in result.findings[0].detail:
        # Through 0.32 it looks at the GPU only once it has loaded.
        return {"backend": "DEEPGEMM_MEGA_MOE"} if d.release <= 32 else {"refused": "its GPU"}
    if layer is None:
        return {"refused": result.findings[0].detail}
    raised = [limit.id for limit in LIMITS if limit.in_python and limit.breach(layer)]
    ids = {finding.id for finding in result.findings}
    if "fp8-block-split" in raised:
        return {"refused": raised[0]}
    if "kimi-rank-floor" in ids:
        return {"crashed": "w13_weight_packed"}
    if layer.created.intermediate % 2 and (d.quant.storage, d.quant.method) == (
        Storage.MXFP4,
        Method.QUARK,
    ):
        assert ids & {"split-quant-group", "shard-overflow"}
        return {"crashed": "AssertionError"}  # Two values share a byte.
    if "no-weight-layout" in ids and not d.gpu.rocm:
        raised.append("no-weight-layout")
    expected: dict[str, Any] = {"backend": layer.backend.name, "created": list(layer.created)}
    expected["shared_refused"] = dense_too and "shared-expert-split" in ids
    expected["tokens_fit"] = "no-token-batching" not in ids
    if "TRTLLM_MXFP4" in layer.backend.name:
        expected["monolithic"] = layer.backend.kind is CallStyle.MONOLITHIC
    if (pads := stock_pads(layer)) and d.quant.method is not Method.AT_LOAD:
        expected["pads"] = [pads.hidden, pads.intermediate]
    errors = [f for f in result.findings if f.severity == "error"]
    unmended = {
        f.id for f in errors if not f.handled or (result.aligned and f.id in ABOUT_THE_SIZE)
    }
    if (
        not unmended - set(raised)
        and d.quant.storage is not Storage.INTEGERS
        and d.quant.method is not Method.AT_LOAD
        and (d.quant.storage, layer.backend.name) != (Storage.MXFP8, "FLASHINFER_TRTLLM")
    ):  # Otherwise a kernel fails, and repacking may happen to first.
        expected["allocated"] = None if raised else list(layer.allocated)
    return expected


def agrees(expected: dict[str, Any], seen: dict[str, Any]) -> bool:
    if "refused" in expected:
        return "refused" in seen
    if "crashed" in expected:
        return expected["crashed"] in seen.get("crashed", "") or "refused" in seen
    same = all(seen.get(key) == value for key, value in expected.items())
    return (
        same
        and "refused" not in seen
        and ("aligned" in expected or ("pads" in seen) == ("pads" in expected))
    )


def predict_with_plugin(d: Deployment) -> dict[str, Any] | None:
    """What `align-shards` and the guard must do. None where vLLM or the plugin stops anyway."""
    result = assess(d)
    if any(finding.id in ("kimi-rank-floor", "no-weight-layout") for finding in result.findings):
        return None
    runs = result.verdict in (Verdict.CLEAN, Verdict.MENDED)
    expected: dict[str, Any] = {"guard_refuses": []} if runs else {}
    if layer := result.aligned:
        sizes = {"backend": layer.backend.name, "created": list(layer.created)}
        return expected | sizes | {"aligned": True}
    return expected | {"aligned": False} if runs else None


def _with_tower(config: dict[str, Any]) -> dict[str, Any]:
    """vLLM refuses a Gemma-4 that has none, though no point builds it."""
    tower = {"vision_config": {"model_type": "gemma4_vision"}}
    return tower | config if config["model_type"] == "gemma4" else config


def _points(vendor: str, draws: int, only: str, work: Path) -> Iterator[Point]:
    from tools.compare import pretended_gpu
    from tools.compare.layer import ModelBlock

    release = resolve_release(None).minor
    gpus = VENDORS[vendor]
    for number, first in enumerate(gpus):
        for place, variant in enumerate(variants()):
            gpu = TWINS.get(first, first) if place % 2 else first
            model = read_model(variant.config)
            assert model is not None
            if model.other_activations:  # the layer that is built has it
                model = model._replace(activation=model.other_activations[0], other_activations=())
            if release < model.family.since or only not in variant.name:
                continue
            deployments = [
                d
                for serve in serves(
                    variant, model.quants[0], gpu, release, draws if number < 2 else 1
                )
                for d in [deployment(model, resolve_gpu(gpu), release, serve)]
                if not why_impossible(model, serve.layout, serve.eplb, 0)
                and not why_heads_unfit(model, serve.layout.tp)
                and not assess(d).not_modelled
            ]
            # ROCm refuses those names before there is a layer to compare.
            if deployments and not (vendor == "amd" and variant.quantization in NOT_ON_ROCM):
                dense_too = variant.published and model.shared_block > 1
                (work / "config.json").write_text(json.dumps(_with_tower(variant.config)))
                pretended_gpu.switch(gpu)
                real = ModelBlock(work, variant, dense_too)
                yield from (Point(variant.name, d, real, dense_too) for d in deployments)


def _disagreement(point: Point, expected: dict[str, Any]) -> Iterator[dict[str, Any]]:
    from tools.compare import pretended_gpu

    serve = point.d.serve
    with mock.patch.dict(os.environ, serve.env):
        pretended_gpu.read_variables()
        pretended_gpu.install_quark(point.d.has_quark)
        seen = point.real.observe(serve, "guard_refuses" in expected)
    if not agrees(expected, seen):
        flags = {k: v for k, v in serve._asdict().items() if v != serve._field_defaults[k]}
        case = {"model": point.name, "gpu": point.d.gpu.name, **flags, "layout": serve.layout.name}
        yield {**case, "preflight": expected, "vllm": seen}


def _suggestions(points: list[Point]) -> Iterator[Point]:
    """Whatever `check` would advise in place of a point, once each."""
    seen = {(point.name, point.d.gpu, repr(point.d.serve)) for point in points}
    for point in points:
        for other in alternatives(assess(point.d)):
            if (key := (point.name, point.d.gpu, repr(other.d.serve))) not in seen:
                seen.add(key)
                yield point._replace(d=other.d)


def compare_vendor(vendor: str, draws: int, only: str, work: Path) -> dict[str, Any]:
    """Every point on stock vLLM, and then again with the plugin."""
    from tools.compare import pretended_gpu

    pretended_gpu.pretend(VENDORS[vendor][0])
    points, aligned = [], 0
    disagreements: list[dict[str, Any]] = []
    for point in _points(vendor, draws, only, work):
        points.append(point)
        disagreements += _disagreement(point, predict(point.d, point.dense_too))
    suggestions = list(_suggestions(points))
    for point in suggestions:
        pretended_gpu.switch(point.d.gpu.name)
        disagreements += _disagreement(point, predict(point.d, point.dense_too))
    cuda_fix.register()
    load_fix.register()
    for gpu, own in groupby(points, lambda point: point.d.gpu.name):
        pretended_gpu.switch(gpu)
        for point in own:
            if expected := predict_with_plugin(point.d):
                aligned += expected["aligned"]
                disagreements += _disagreement(point, expected | {"shared_refused": False})
    return {
        "compared": len(points) + len(suggestions),
        "aligned": aligned,
        "disagreements": disagreements,
    }


def compare_architectures(part: str, only: str, census: str) -> dict[str, Any]:
    from tools.compare import pretended_gpu

    pretended_gpu.pretend(VENDORS["nvidia"][0])
    from tools.compare import moe_blocks, whole_models

    return whole_models.compare(only, census) if part == WHOLE else moe_blocks.compare(only)


def run_vendor(vendor: str, draws: int, only: str, census: str) -> dict[str, Any]:
    """Runs one part in a process of its own, because vLLM fixes its vendor at import."""
    with tempfile.TemporaryDirectory() as work:
        env = {name: value for name, value in os.environ.items() if not name.startswith("VLLM_")}
        command = [sys.executable, "-m", "tools.compare", f"--vendor={vendor}", f"--draws={draws}"]
        code = subprocess.run(
            [*command, f"--only={only}", f"--census={census}", f"--work={work}"],
            env=env | STOCK | with_checkout() | {"VLLM_CACHE_ROOT": work},
            stdout=sys.stderr,
            check=False,
        ).returncode
        if code:
            failure = {"vendor": vendor, "error": f"the comparison ended with status {code}"}
            return {"disagreements": [failure]}
        return dict(json.loads(Path(work, "result.json").read_text()))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.compare", description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--vendor", choices=PARTS, help="default: all")
    parser.add_argument("--draws", type=int, default=2, help="for each model, format and GPU")
    parser.add_argument("--only", default="", help="the models with this in their name")
    parser.add_argument("--census", default="", help="a JSON list of whole models, for our own")
    parser.add_argument("--work", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.work:
        gc.set_threshold(200_000)
        result = (
            compare_architectures(args.vendor, args.only, args.census)
            if args.vendor in (MODELS, WHOLE)
            else compare_vendor(args.vendor, args.draws, args.only, args.work)
        )
        (args.work / "result.json").write_text(json.dumps(result))
        return 0
    vendors = [args.vendor] if args.vendor else PARTS
    with ThreadPoolExecutor() as pool:
        given = (args.draws, args.only, args.census)
        results = list(pool.map(lambda vendor: run_vendor(vendor, *given), vendors))
    compared, aligned, built, whole = (
        sum(result.get(key, 0) for result in results)
        for key in ("compared", "aligned", "architectures", "whole_models")
    )
    disagreements = [each for result in results for each in result["disagreements"]]
    report = {"schema": 1, "vllm": version("vllm"), "compared": compared}
    report |= {"aligned": aligned, "architectures": built, "whole_models": whole}
    report["not_built"] = {k: v for each in results for k, v in each.get("not_built", {}).items()}
    if args.json:
        print(json.dumps(report | {"disagreements": disagreements}))
    else:
        print(*map(json.dumps, disagreements), sep="\n")
        counts = f"{compared} layouts, {built} architectures and {whole} whole models"
        print(f"vLLM {report['vllm']}: {counts} compared")
        print(f"{len(disagreements)} disagree")
    return 0 if compared + built + whole and not disagreements else 1


if __name__ == "__main__":
    sys.exit(main())
