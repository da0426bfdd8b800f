"""`VLLM_MOEPAD_GUARD=prove`: runs `moepad prove` for this deployment, once for each node."""

import fcntl
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from moepad.shared import admission, fix_log
from moepad.shared.judgement import BROKEN, RIGHT, UNKNOWN, Judgement
from moepad.shared.live_config import prove_arguments
from moepad.shared.proof_key import proof_key
from moepad.shared.settings import GUARD, STRICT

_OF_THIS_RANK = re.compile(r"(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_.*|VLLM_DP_.*|TORCHELASTIC_.*")
_NOT_THE_LAYERS_FAULT = re.compile(r"out of memory|OutOfMemory|hung for|Killed", re.IGNORECASE)
_IMPORTED = time.time()


def _environment() -> dict[str, str]:
    """On one GPU, since the machine's others may be someone else's: a worker's own, or in the
    front end the first."""
    import torch
    from vllm.platforms import current_platform

    env = {k: v for k, v in os.environ.items() if not _OF_THIS_RANK.fullmatch(k)}
    if torch.cuda.device_count():
        name = current_platform.device_control_env_var
        index = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        own = env[name].split(",")[index] if env.get(name) else str(index)
        env |= {key: own for key in (name, "HIP_VISIBLE_DEVICES") if key == name or key in env}
    return env | {GUARD: "off", STRICT: "0"}


def read_result(stdout: str, stderr: str) -> Judgement:
    """The judgement in what `moepad prove --json` printed."""
    if not stdout.strip():
        cause = stderr.strip().rpartition("\n")[2] or "it printed nothing"
        return Judgement(UNKNOWN, f"prove could not tell: {cause[:300]}")
    report = json.loads(stdout)
    layers = {case["id"]: case["fixed"] for case in report["cases"] if case["fixed"]}
    for name, layer in sorted(layers.items(), key=lambda item: item[1]["kind"] == "error"):
        wrong, detail = layer["kind"] in ("wrong", "nan"), layer["detail"][:300]
        if wrong or (layer["kind"] == "error" and not _NOT_THE_LAYERS_FAULT.search(detail)):
            words = f"prove found that {name} {'is WRONG' if wrong else 'CRASHES'}: {detail}"
            words += f". Use another layout or --moe-backend. Refused, because {GUARD}=prove."
            return Judgement(BROKEN, words, fatal=True)
    if report["ok"] and layers:
        return Judgement(RIGHT, "prove measured it right on this GPU")
    doubts = (layer["detail"] for layer in layers.values() if layer["kind"] != "ok")
    cause = report["problem"] or next(doubts, "it found no layer")
    return Judgement(UNKNOWN, f"prove could not tell: {cause[:300]}")


def _run(config: Any) -> Judgement:
    fix_log.logger.info("moepad: running `moepad prove` before the weights load")
    done = subprocess.run(
        [sys.executable, "-m", "moepad", "prove", "--json", *prove_arguments(config)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        env=_environment(),
    )
    return read_result(done.stdout, done.stderr)


def once_for_the_node(key: str, run: Callable[[], Judgement]) -> Judgement:
    """The first worker to get here runs it. The others wait, and take its result."""
    path = Path(tempfile.gettempdir(), f"moepad-{os.getuid()}-{key}")
    with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+") as file:
        if os.fstat(file.fileno()).st_uid != os.getuid():
            raise PermissionError(f"{path} is another user's")
        fcntl.flock(file, fcntl.LOCK_EX)
        with suppress(ValueError, TypeError):
            finished, verdict, words, fatal = json.load(file)
            if finished > _IMPORTED:  # or it is from an earlier start
                return Judgement(verdict, words, fatal=fatal)
        found = run()
        file.seek(0)
        file.truncate()
        json.dump([time.time(), found.verdict, found.words, found.fatal], file)
        return found


def judge(config: Any) -> Judgement:
    from vllm import envs

    if admission.admitted_by(config.model_config):
        return Judgement(RIGHT, "prove measured it right on this install, and admitted it")
    key = proof_key(config)
    passed = Path(envs.VLLM_CACHE_ROOT, "moepad", f"{key}.passed")
    if os.path.isfile(passed):
        return Judgement(RIGHT, "prove measured it right on an earlier start")
    found = once_for_the_node(key, lambda: _run(config))
    if found.verdict == RIGHT:
        with suppress(OSError):  # a read-only cache only costs the next start its time
            passed.parent.mkdir(parents=True, exist_ok=True)
            passed.touch()
    return found


def admit(config: Any) -> None:
    """For an architecture that is on no list. `moepad prove` itself records a pass."""
    found = judge(config)
    if found.fatal:
        raise fix_log.RefusedError(f"moepad: guard: {found.words}")
    log = fix_log.logger.info if found.verdict == RIGHT else fix_log.logger.warning
    log("moepad: guard: %s", found.words)
