"""`moepad check` as a function."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from moepad.preflight.errors import NotModelledError
from moepad.preflight.findings.advice import alternatives, survey, why_not_possible
from moepad.preflight.findings.anywhere import on_every_gpu
from moepad.preflight.findings.assess import Assessment, assess
from moepad.preflight.findings.dense_model import dense_findings
from moepad.preflight.findings.report import Report
from moepad.preflight.inputs.command import Command, read_command
from moepad.preflight.inputs.files import Json
from moepad.preflight.inputs.gpu_memory import memory_of
from moepad.preflight.inputs.gpus import Gpu, UnknownGpuError, resolve_gpu
from moepad.preflight.inputs.layout import Layout
from moepad.preflight.inputs.model import Model, read_dense_model, read_model
from moepad.preflight.inputs.serve import MOST_GPUS, Serve
from moepad.preflight.inputs.source import load_config, signs_of_quantisation
from moepad.preflight.names import Chip
from moepad.preflight.releases import Release, release_of_image, resolve_release
from moepad.preflight.rules.at_load import deployment
from moepad.preflight.rules.coverage import left_out
from moepad.preflight.rules.deployment import Deployment
from moepad.preflight.rules.scope import check_backend_name, open_questions, remarks
from moepad.preflight.text import plain
from moepad.shared.errors import BadInputError

LAYOUT_FLAGS = {"tensor-parallel-size", "data-parallel-size"}
UNNAMED_GPU = "unnamed"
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
    return judge(read_command(model, flags, env), gpu, vllm, gpus)


def _card(gpu: str | None) -> tuple[Gpu, bool]:
    """The GPU, and whether it is modelled. If not, its chip is a placeholder."""
    if gpu == UNNAMED_GPU:
        return Gpu(UNNAMED_GPU, Chip.SM90), False
    try:
        return resolve_gpu(gpu), True
    except UnknownGpuError as error:
        return Gpu(error.name, Chip.SM90), False


def _doubts(asked: Command, model: Model, release: Release) -> Iterator[str]:
    """What was assumed of the input itself."""
    if release.is_unknown and release.assumption:
        yield release.assumption
    yield from asked.place.doubts
    if asked.line.unknown:
        yield f"no known vLLM has {' '.join(asked.line.unknown)}: assumed no bearing on padding"
    if not model.quantised and (format := signs_of_quantisation(asked.config_source())):
        yield (
            f"the model's name says {format}, but it has no quantization_config, so "
            "hf_quant_config.json seems to be missing: assumed 16-bit weights"
        )


def judge(
    asked: Command,
    gpu: str | None = None,
    vllm: str | None = None,
    gpus: int | None = None,
    load: Callable[[str, str | None], Json] = load_config,
) -> Report:
    """`check`, for a command that has been read."""
    line, image = asked.line, asked.place.image
    serve = asked.serve._replace(other_flags=line.others)
    check_backend_name(serve.moe_backend)
    release = (
        resolve_release(vllm) if vllm is not None or image is None else release_of_image(image)
    )
    named = None if gpu is None else _card(gpu)
    name = plain(asked.source(), 200)
    config = asked.config(load)
    try:
        experts = read_model(config, with_draft=bool(serve.draft))
    except NotModelledError as error:
        return Report(name, unreadable=str(error))
    if experts is None:
        return _judge_dense(name, config, asked, gpu, release)

    card, modelled = named or _card(None)
    notes = [release.assumption] if release.assumption else []
    doubts = list(_doubts(asked, experts, release))
    if card.rocm and serve.moe_backend.startswith("aiter") and USE_AITER not in serve.env:
        serve = serve._replace(env={**serve.env, USE_AITER: "1"})
        notes.append(f"assumed {USE_AITER}=1, without which vLLM refuses this --moe-backend")
    memory = memory_of(gpu, card if modelled else None)
    d = replace(deployment(experts, card, release.minor, serve), memory=memory)
    doubts += open_questions(d)
    ranking: list[Assessment] = []
    impossible: dict[Layout, str] = {}
    if gpus is not None and not LAYOUT_FLAGS & line.flags.keys():
        if not modelled:
            raise UnknownGpuError(card.name)
        ranks, pipelines = _ranks(serve, gpus), "pipeline-parallel-size" not in line.flags
        ranking, impossible = survey(d, ranks, pipelines)
        best = ranking[0] if ranking else _nearest_to_fitting(d, ranks, pipelines)
        if best is None:
            reasons = "; ".join(list(dict.fromkeys(impossible.values()))[:3])
            raise BadInputError(f"no layout of {gpus} GPUs is possible: {reasons}")
        result = best
    else:
        _require_possible(d, gpus)
        result = assess(d) if modelled else on_every_gpu(d, card.name)
    notes += remarks(d, result.layer.backend.name if result.layer else None)
    return Report(
        name,
        result,
        alternatives=tuple(alternatives(result)) if modelled and not ranking else (),
        ranking=tuple(ranking),
        impossible=impossible,
        assumptions=tuple(dict.fromkeys((*notes, *doubts))),
        ignored_flags=tuple(flag for flag in line.ignored if not _is_named(flag, result)),
        release_assumed=release.assumption is not None,
        doubts=tuple(doubts),
    )


def _judge_dense(
    name: str, config: Json, asked: Command, gpu: str | None, release: Release
) -> Report:
    """It needs no GPU. If one is named, the weights must fit it."""
    card, modelled = _card(UNNAMED_GPU if gpu is None else gpu)
    serve = asked.serve._replace(other_flags=asked.line.others)
    d = deployment(read_dense_model(config), card, release.minor, serve)
    d = replace(d, memory=memory_of(gpu, card) if modelled else None)
    findings, doubts = tuple(dense_findings(d)), list(asked.place.doubts)
    if any(finding.handled for finding in findings):  # or stock vLLM runs it, as it always has
        doubts = list(_doubts(asked, d.model, release))
        doubts += (f"not checked: {part}" for part in left_out(d))
    return Report(name, assumptions=tuple(doubts), doubts=tuple(doubts), dense_findings=findings)


def _nearest_to_fitting(d: Deployment, ranks: int, pipelines: bool) -> Assessment | None:
    """Its finding says by how much the weights exceed the GPU."""
    possible = survey(replace(d, memory=None), ranks, pipelines)[0]
    lightest = min(possible, key=lambda each: each.weights_gib, default=None)
    return lightest and assess(replace(lightest.d, memory=d.memory))


def _is_named(flag: str, result: Assessment) -> bool:
    """Whether a finding names the flag, as its cause or as what keeps a fix from acting."""
    said = (f"{each.detail} {each.plugin}".replace(",", " ") for each in result.findings)
    return any(flag in words.split() for words in said)


def _ranks(serve: Serve, gpus: int) -> int:
    fixed = serve.layout.pp * serve.layout.pcp
    if not 1 <= gpus <= MOST_GPUS:
        raise BadInputError(f"--gpus must be from 1 to {MOST_GPUS}, not {gpus}")
    if gpus % fixed:
        raise BadInputError(f"--gpus {gpus} is no multiple of PP x PCP, which is {fixed}")
    return gpus // fixed


def _require_possible(d: Deployment, gpus: int | None) -> None:
    layout = d.layout
    if gpus not in (None, layout.gpus):
        raise BadInputError(f"{layout.name} takes {layout.gpus} GPUs, but --gpus is {gpus}")
    if reason := why_not_possible(d, layout):
        raise BadInputError(
            f"{layout.name} is impossible: {reason}. --gpus {layout.gpus} in place of the layout "
            "flags lists those that are possible"
        )
