"""The server cases: stock `vllm serve`, then the same command with the plugin."""

import math
import os
import time
import urllib.error
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from http.client import HTTPException
from pathlib import Path

from moepad.harness import container
from moepad.harness.engine import free_port
from moepad.harness.lanes import Lane
from moepad.harness.process.groups import Group
from moepad.harness.process.host import STOCK, Host, lane_environment
from moepad.harness.results import FAILED, CaseResult, Outcome
from moepad.harness.spec import Case
from moepad.matrix import live, runner, verdict
from moepad.matrix.serving import trained
from moepad.matrix.serving.completions import complete
from moepad.matrix.serving.launch import Server, ServerError, excerpt, first_error
from moepad.shared.errors import UndeterminedError
from moepad.shared.text import one_line

# The longer prompt outgrows the sliding window.
PROMPTS = [[(7 * i * i + 13 * seed) % 250 + 3 for i in range(n)] for seed, n in enumerate((140, 5))]
# On the worst logprob. bfloat16 costs about 0.1; real AITER also quantises activations to FP8.
TOLERANCE, FP8_TOLERANCE = 0.25, 0.6
_REAL_MODEL_ROUNDS = 20
# Compiled and in CUDA graphs, as by default, but few of them, and with no claim on the whole GPU.
_SMALL_ENGINE = (
    *("--attention-backend", "TRITON_ATTN", "--max-num-seqs", "4"),
    *("--kv-cache-memory-bytes", str(2**26), "--gpu-memory-utilization", "0.1"),
)


@dataclass(frozen=True)
class RealModel:
    name: str
    args: tuple[str, ...] = ()


def arguments(case: Case, model: str, generated: bool) -> list[str]:
    args = [model, "--served-model-name", "moepad", "--moe-backend", case.backend]
    args += ["--tensor-parallel-size", str(case.tp), "--data-parallel-size", str(case.dp)]
    args += ["--enable-expert-parallel"] if case.ep else []
    if case.trained:
        return [*args, *trained.FLAGS]
    args += _SMALL_ENGINE if case.in_vllm else ()
    return args + (["--skip-tokenizer-init", "--max-model-len", "256"] if generated else [])


def _from_here(word: str) -> str:
    """The server starts in another folder, so a word that names a file here gets its whole path."""
    flag, equals, value = word.rpartition("=")
    return flag + equals + os.path.abspath(value) if os.path.exists(value) else word


def _nodes(lane: Lane, case: Case) -> list[tuple[list[str], dict[str, str]]]:
    """The flags and variables of each process to start: one, unless the ranks must share a GPU.

    NCCL refuses two ranks on one GPU of one host. So each rank is a node, under a name of its own,
    and they talk over loopback.
    """
    if not lane.real or case.ranks <= lane.gpus:
        return [([], {})]
    flags = [
        "--nnodes",
        str(case.ranks),
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        str(free_port()),
        "--disable-custom-all-reduce",
    ]
    variables = {
        "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
        "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
        "NCCL_IB_DISABLE": "1",
        "NCCL_NET": "Socket",
    }
    return [
        (
            [*flags, "--node-rank", str(rank), *(["--headless"] if rank > 0 else [])],
            variables | {"NCCL_HOSTID": f"moepad-{rank}"},
        )
        for rank in range(case.ranks)
    ]


def _ask(servers: list[Server], case: Case, rounds: int) -> tuple[trained.Stages, Outcome]:
    """Completions from every DP rank, and the workers' own account of what the fixes did."""
    found, stages, server = Outcome("ok", ""), {}, servers[0]
    try:
        server.wait_until_ready()
        workers = live.worker_statuses(live.over_http(server.url))
        for worker in workers:
            found.add_status(worker)
        if case.trained:
            stages = trained.ask(server, case.dp)
        else:
            asked = ((p, rank) for _ in range(rounds) for rank in range(case.dp) for p in PROMPTS)
            stages = {"load": [complete(server, *each) for each in asked]}
        logged = sum(each.log.count(f"moepad: {case.fix} took effect") for each in servers)
        acted = [
            w for w in workers for fix in w["fixes"] if fix["id"] == case.fix and fix["layers"]
        ]
        if acted and not len(acted) == case.ranks <= logged:
            raise ServerError(
                f"{case.fix} acted in {len(acted)} of {case.ranks} workers; {logged} logged it"
            )
    except (ServerError, UndeterminedError, OSError, HTTPException) as error:
        cause = error.read().decode() if isinstance(error, urllib.error.HTTPError) else str(error)
        container.blame_a_full_disk(first_error(server.log))
        found.kind, found.stage, found.log = "error", "run", excerpt(server.log)
        found.detail = f"server: {first_error(server.log) or cause}"
        # vLLM cannot write a NaN logprob as JSON, and says so instead.
        if "not JSON compliant" in found.detail + cause:
            found.kind, found.detail = "nan", "NaN logprobs"
    return stages, found


def _score(
    host: Host, case: Case, folder: Path | None, stages: trained.Stages, found: Outcome
) -> None:
    texts = [text for each in stages.values() for text in each]
    values = [value for text in texts for value in text.logprobs]
    # vLLM's API turns -inf into -9999.
    if not all(value is not None and math.isfinite(value) and value > -9999 for value in values):
        found.kind, found.detail = "nan", "NaN logprobs"
        return
    if folder is None:
        found.detail = f"{len(values)} finite logprobs (no reference for a real model)"
        return
    module = trained.UPDATES if case.trained else "moepad.matrix.serving.small_model"
    [reference] = host.run(Group(f"{module}:logprobs", (folder, [text.tokens for text in texts])))
    if reference.error:
        found.kind, found.stage, found.log = "error", "reference", reference.log
        found.detail = f"reference: {reference.error}"
        return
    if case.trained:
        trained.score(stages, reference.value, found)
        return
    expected = [value for row in reference.value for value in row]
    found.max_error = max(abs(a - b) for a, b in zip(values, expected, strict=True))
    right = found.max_error <= (FP8_TOLERANCE if host.lane.name == "mi355x" else TOLERANCE)
    found.kind = "ok" if right else "wrong"
    found.detail = f"logprobs {'within' if right else 'off by'} {found.max_error:.2f}"


def lane_setup(
    host: Host, case: Case, folder: Path | None
) -> tuple[list[str], dict[str, str], list[str]]:
    """What a server needs on this lane: flags and variables, and the stand-ins that they bring."""
    env = {**lane_environment(host.lane), **runner.case_environment(case)}
    env.pop("VLLM_API_KEY", None)
    if folder:
        # A gpt-oss server would otherwise fetch its chat format's vocabulary.
        env |= {"HF_HUB_OFFLINE": "1", "TIKTOKEN_ENCODINGS_BASE": str(folder)}
    if host.lane.real:
        return [], env, []
    from moepad.matrix.standins import cpu_server

    env |= cpu_server.environment(case.vendor, host.folder, env)
    return list(cpu_server.ARGUMENTS), env, cpu_server.stand_ins(case)


def run_case(
    host: Host, case: Case, deadline: float | None = None, model: RealModel | None = None
) -> CaseResult:
    lane, start = host.lane, time.monotonic()
    model = None if case.in_vllm else model
    if model:  # the reports' own layouts
        case = (
            replace(case, dp=8, id="serve-model-dp8-ep")
            if case.ep
            else replace(case, tp=4, id="serve-model-aiter-tp4")
        )
    if skip := lane.skip(case):
        return CaseResult(case.id, case.fix, *skip)
    folder = None if model else host.folder / case.id
    if case.trained:
        try:
            folder = trained.download(case.trained)
        except Exception as error:
            why = f"{case.trained} could not be downloaded: {one_line(error)[:300]}"
            return CaseResult(case.id, case.fix, "not run", why)
    elif folder:
        group = Group("moepad.matrix.serving.small_model:write", (lane.sized(case).experts, folder))
        if cause := host.run(group)[0].error:
            return CaseResult(case.id, case.fix, FAILED, f"no checkpoint: {cause}")
    args = arguments(case, _from_here(model.name) if model else str(folder), generated=not model)
    args += map(_from_here, model.args if model else ())
    more, env, stand_ins = lane_setup(host, case, folder)
    args, env["VLLM_SERVER_DEV_MODE"] = [*args, *more], "1"

    def side(name: str, extra: Mapping[str, str]) -> Outcome:
        seconds = deadline or 2 * runner.default_deadline(lane)
        with ExitStack() as running:
            servers = []
            for node, (flags, own) in enumerate(_nodes(lane, case)):
                log = host.folder / f"{case.id}-{name}-{node}.log"
                server = Server([*args, *flags], {**env, **extra, **own}, log, seconds)
                servers.append(running.enter_context(server))
            texts, found = _ask(servers, case, _REAL_MODEL_ROUNDS if model else 1)
        if found.kind == "ok":
            _score(host, case, folder, texts, found)
        return found

    stock, fixed = side("stock", STOCK), side("fixed", {})
    name, reason = verdict.decide(case, stock, fixed, same=True)
    seconds = round(time.monotonic() - start, 1)
    result = CaseResult(
        case.id, case.fix, name, reason, stock, fixed, ["server"], stand_ins, seconds
    )
    return verdict.with_evidence(result, case)
