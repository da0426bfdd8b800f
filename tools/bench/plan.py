"""Which measurements make up the benchmark. Each runs in a rank of the matrix."""

import json
import os
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from moepad.harness import aiter_tuning
from moepad.harness.lanes import CPU, Lane
from moepad.harness.process.groups import Group
from moepad.harness.process.host import STOCK, Host
from moepad.harness.results import SCHEMA
from moepad.harness.spec import Case
from moepad.matrix import runner
from moepad.matrix.cases import BY_ID, DEEPSEEK_V41, SMALL
from moepad.matrix.job import Job
from moepad.shared.errors import UndeterminedError
from moepad.shared.registry import FIX_IDS
from tools import ROOT
from tools.bench.layouts import DECODED, LAYOUTS, TimedLayer
from tools.own_ranks import host_for

SIZES = (1, 4, 64, 1439, 16384)
_NO_DP = replace(
    BY_ID["modular-without-dp"], experts=replace(SMALL, hidden=2880, renormalize=False)
)
_ALIGNED = replace(_NO_DP, experts=replace(_NO_DP.experts, hidden=3072), control=True)
PAD_SIZES = (1, 4, 16, 64, 1439, 16384)
PATHS = {"no DP": _NO_DP, "DP2+EP": replace(_NO_DP, dp=2, ep=True)}


def _one_rank_of_v41(intermediate: int, count: int) -> Case:
    experts = replace(DEEPSEEK_V41, intermediate=intermediate, count=count)
    return replace(BY_ID["w4a16"], experts=experts)


def _measure(host: Host, function: str, case: Case, *args: Any, **env: str) -> Any:
    job = Job(host.lane.sized(case), host.lane)
    group = runner.job_group(job, STOCK | env, 3600, f"tools.bench.{function}")
    results = host.run(replace(group, args=(job, *args)))
    if error := next((result.error for result in results if result.error), ""):
        raise UndeterminedError(f"{function} failed: {error}")
    return min(results, key=lambda result: result.rank).value


def count_memory(host: Host, sizes: tuple[int, ...] = SIZES) -> dict[str, Any]:
    return {
        path: _measure(host, "finalize_width:count_memory", c, sizes) for path, c in PATHS.items()
    }


def time_aiter_pad(
    host: Host, pairs: int, sizes: tuple[int, ...] = PAD_SIZES, widths: tuple[int, ...] = (576, 288)
) -> dict[str, Any]:
    """With the installed table, and with the kernels on which the pad saves work."""
    found: dict[str, Any] = {"aiter_pad": {}, "aiter_pad_pinned": {}}
    function = "aiter_intermediate_pad:time_pad"
    pinned = tuple(n for n in sizes if any(n in each.tokens for each in aiter_tuning.FAULTY))
    for width in widths:
        case = _one_rank_of_v41(width, DEEPSEEK_V41.count)
        layer = host.lane.sized(case).experts
        table = aiter_tuning.pin(host.folder / "pinned.csv", layer, aiter_tuning.FAULTY)
        found["aiter_pad"][width] = _measure(host, function, case, sizes, pairs)
        found["aiter_pad_pinned"][width] = _measure(host, function, case, pinned, pairs, **table)
    return found


def _holds_everything(lane: Lane) -> bool:
    return lane.chip.startswith(("sm_9", "sm_10"))


def batches_for(lane: Lane) -> list[tuple[TimedLayer, ...]]:
    """The layouts that share the GPU at a time. All of them take 63 GiB, and half need FP8."""
    if _holds_everything(lane):
        return [LAYOUTS]
    on_marlin = (layout for layout in LAYOUTS if layout.marlin)
    return [tuple(own) for _, own in groupby(on_marlin, lambda layout: layout.quant)]


def _side_by_side(host: Host, function: str, runs: Sequence[Any], *args: Any) -> list[Any]:
    """What the function gives for each of `runs`, in a process of its own."""
    results = host.run(Group(function, (runs, *args), len(runs), deadline=3600))
    if failed := next((result for result in results if result.error), None):
        raise UndeterminedError(f"{runs[failed.rank]} failed: {failed.error}\n{failed.log[-3000:]}")
    return [result.value for result in sorted(results, key=lambda each: each.rank)]


def time_alignment(lane: Lane) -> list[dict[str, Any]]:
    native, found = replace(lane, name="native"), []
    with host_for(native) as host:
        for layouts in batches_for(lane):
            found += _side_by_side(host, "tools.bench.align_shards:time_layer", layouts, native)
    return found


def time_decoding(lane: Lane) -> list[dict[str, Any]]:
    native = replace(lane, name="native")
    with host_for(native) as host:
        return _side_by_side(host, "tools.bench.decode:time_decoding", DECODED, native)


def time_engines(lane: Lane) -> list[dict[str, Any]]:
    """Stock vLLM and `fast` side by side, which takes about 72 GiB."""
    with host_for(replace(lane, name="native")) as host:
        return _side_by_side(host, "tools.bench.engine:time_engine", ("stock", "fast"))


ON_REAL_KERNELS = {"alignment": time_alignment, "decoding": time_decoding, "engines": time_engines}
"""By their keys in the results."""


def _fitting(lane: Lane) -> list[str]:
    if "align-shards" not in FIX_IDS or lane.vendor != "nvidia":
        return []
    return list(ON_REAL_KERNELS) if _holds_everything(lane) else ["alignment"]


def _head(lane: Lane) -> dict[str, Any]:
    return {"schema": SCHEMA, "lane": lane.name, "device": lane.device}


def on_real_kernels(lane: Lane, parts: Sequence[str]) -> dict[str, Any]:
    """A run that has only these parts."""
    if unfit := [part for part in parts if part not in _fitting(lane)]:
        raise UndeterminedError(
            f"{unfit[0]} cannot be timed on {lane.device}; Hopper has all parts"
        )
    with host_for(replace(lane, name="native")) as host:
        found = _head(lane) | {"versions": host.versions()}
    return found | {part: ON_REAL_KERNELS[part](lane) for part in parts}


def _upstream_counts(python: str, lane: Lane) -> dict[str, Any]:
    python = os.path.abspath(shutil.which(python) or python)  # it runs in the checkout
    command = [python, "-m", "tools.bench", "--counts-only", "--json", "--lane", lane.name]
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=False, cwd=ROOT)
    except OSError as error:
        raise UndeterminedError(f"cannot run {python}: {error.strerror}") from None
    if done.returncode:
        raise UndeterminedError(f"{python} failed: {done.stderr.strip().rpartition(chr(10))[2]}")
    found: dict[str, Any] = json.loads(done.stdout)
    return found


def benchmark(lane: Lane, pairs: int, upstream: str | None, counts_only: bool) -> dict[str, Any]:
    """The expert kernel is left out on every lane, so b200 and mi355x measure as `gpu` does."""
    stand_in = replace(lane, name="gpu") if lane.gpus else CPU
    found = _head(lane) | {
        "versions": {},
        "upstream": _upstream_counts(upstream, stand_in) if upstream else None,
        "aiter_pad": None,
        "aiter_pad_pinned": None,
    }
    finalize, aiter = (name in FIX_IDS for name in ("finalize-width", "aiter-intermediate-pad"))
    if not counts_only:
        found |= {part: ON_REAL_KERNELS[part](lane) for part in _fitting(lane)}
    with host_for(stand_in) as host:
        found["versions"] = host.versions()
        found["memory"] = count_memory(host) if finalize else {}
        if counts_only:
            return found
        if finalize:
            for key, case in (("finalize", _NO_DP), ("unaffected", _ALIGNED)):
                found[key] = _measure(host, "finalize_width:time_kernels", case, SIZES, pairs)
        if aiter:
            layer = _one_rank_of_v41(576, 384 if lane.gpus else 96)
            found["zero_fill"] = _measure(host, "aiter_intermediate_pad:time_zero_fill", layer, 7)
    if aiter and lane.name == "mi355x":
        with host_for(lane) as host:
            found |= time_aiter_pad(host, pairs)
    return found
