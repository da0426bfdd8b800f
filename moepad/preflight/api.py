"""`moepad check` as a function."""

import os
from collections.abc import Mapping, Sequence

from moepad.preflight.errors import NotModelledError
from moepad.preflight.findings.advice import alternatives, survey
from moepad.preflight.findings.assess import assess
from moepad.preflight.findings.report import Report
from moepad.preflight.inputs.command import read_command
from moepad.preflight.inputs.gpus import resolve_gpu
from moepad.preflight.inputs.layout import why_impossible
from moepad.preflight.inputs.model import read_model
from moepad.preflight.inputs.serve import MOST_GPUS, Serve
from moepad.preflight.releases import resolve_release
from moepad.preflight.rules.deployment import Deployment
from moepad.preflight.rules.scope import assumptions, check_backend_name
from moepad.preflight.text import plain
from moepad.shared.errors import BadInputError

LAYOUT_FLAGS = {"tensor-parallel-size", "data-parallel-size"}
USE_AITER = "VLLM_ROCM_USE_AITER"


def check(
    model: str | os.PathLike[str] | None,
    flags: str | Sequence[str] = (),
    *,
    gpu: str | None = None,
    vllm: str | None = None,
    gpus: int | None = None,
    env: Mapping[str, str] | None = None,
) -> Report:
    """Judge serving `model` (a folder, config file or Hub id) with these `vllm serve` flags.

    `model` may be None if the flags name it. `gpu`, `vllm` and `env` default to this machine's.
    With `gpus` and no TP or DP size, every layout of that many GPUs is ranked.
    Raises BadInputError, or UndeterminedError if there is no GPU or no way to the config.
    """
    asked = read_command(model, flags, env)
    line, serve = asked.line, asked.serve
    check_backend_name(serve.moe_backend)
    release, assumed = resolve_release(vllm)
    card = None if gpu is None else resolve_gpu(gpu)
    name = plain(asked.source(), 200)
    try:
        experts = read_model(asked.config())
    except NotModelledError as error:
        return Report(name, unreadable=str(error))
    if experts is None:
        return Report(name)

    card = card or resolve_gpu(None)
    notes = [assumed] if assumed else []
    if card.rocm and serve.moe_backend.startswith("aiter") and USE_AITER not in serve.env:
        serve = serve._replace(env={**serve.env, USE_AITER: "1"})
        notes.append(f"assumed {USE_AITER}=1, without which vLLM refuses this --moe-backend")
    d = Deployment(experts, experts.quants[0], card, release, serve)
    if gpus is not None and not LAYOUT_FLAGS & line.flags.keys():
        ranking, impossible = survey(d, _ranks(serve, gpus))
        if not ranking:
            reasons = "; ".join(list(dict.fromkeys(impossible.values()))[:3])
            raise BadInputError(f"no layout of {gpus} GPUs is possible: {reasons}")
        result = ranking[0]
    else:
        _require_possible(d, gpus)
        result, ranking, impossible = assess(d), [], {}
    return Report(
        name,
        result,
        alternatives=() if ranking else tuple(alternatives(result)),
        ranking=tuple(ranking),
        impossible=impossible,
        assumptions=(*notes, *assumptions(d, result.layer.backend.name if result.layer else None)),
        ignored_flags=line.ignored,
    )


def _ranks(serve: Serve, gpus: int) -> int:
    fixed = serve.layout.pp * serve.layout.pcp
    if not 1 <= gpus <= MOST_GPUS:
        raise BadInputError(f"--gpus must be from 1 to {MOST_GPUS}, not {gpus}")
    if gpus % fixed:
        raise BadInputError(f"--gpus {gpus} is no multiple of PP x PCP, which is {fixed}")
    return gpus // fixed


def _require_possible(d: Deployment, gpus: int | None) -> None:
    layout, serve = d.layout, d.serve
    if gpus not in (None, layout.gpus):
        raise BadInputError(f"{layout.name} takes {layout.gpus} GPUs, but --gpus is {gpus}")
    if reason := why_impossible(d.model, layout, serve.eplb, serve.redundant_experts):
        raise BadInputError(
            f"{layout.name} is impossible: {reason}. --gpus {layout.gpus} in place of the layout "
            "flags lists those that are possible"
        )
