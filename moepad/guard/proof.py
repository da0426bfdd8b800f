"""`VLLM_MOEPAD_GUARD=prove`: runs `moepad prove` for this deployment, once for each node."""

import fcntl
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import moepad
from moepad.guard.live_config import serve_flags
from moepad.shared import fix_log
from moepad.shared.judgement import BROKEN, RIGHT, UNKNOWN, Judgement
from moepad.shared.settings import GUARD, STRICT

_PACKAGES = (
    "vllm vllm-moepad torch triton flashinfer-python amd-aiter humming-kernels deep-gemm "
    "compressed-tensors amd-quark transformers"
)
# Not every VLLM_* variable: some hold a port, a rank or a random name.
_SETTINGS = re.compile(
    r"AITER_.*|VLLM_.*(MOE|AITER|ROCM|FLASHINFER|GEMM|MARLIN|HUMMING|CUTLASS|TRITON|FP4|FP8|QUANT"
    r"|INVARIANT|PLUGINS|TUNED).*"
)
_OF_THIS_RANK = re.compile(r"(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_.*|VLLM_DP_.*|TORCHELASTIC_.*")
_NOT_THE_LAYERS_FAULT = re.compile(r"out of memory|OutOfMemory|hung for|Killed", re.IGNORECASE)
_IMPORTED = time.time()


def _flags(config: Any) -> dict[str, Any]:
    model, draft = config.model_config, config.speculative_config
    if callable(model.hf_overrides):
        raise ValueError("hf_overrides is a function, which cannot be passed to another process")
    flags = serve_flags(config) | {
        "hf-overrides": model.hf_overrides,
        "trust-remote-code": model.trust_remote_code,
        "speculative-config": draft
        and {
            "method": draft.method,
            "num_speculative_tokens": draft.num_speculative_tokens,
            **({"model": draft.model} if draft.model != model.model else {}),
        },
    }
    return {name: value for name, value in flags.items() if value}


def _arguments(config: Any) -> Iterator[str]:
    model = config.model_config
    source = {
        "model": model.model,
        "revision": model.revision,
        "hf-config-path": model.hf_config_path,
    }
    for name, value in (source | _flags(config)).items():
        if value:
            text = json.dumps(value) if isinstance(value, dict) else value
            yield f"--{name}" if value is True else f"--{name}={text}"


def _versions() -> Iterator[str]:
    for name in _PACKAGES.split():
        with suppress(PackageNotFoundError):
            yield f"{name}=={version(name)}"
    # A wheel from a checkout keeps its version number from one commit to the next.
    digest = hashlib.sha256()
    for folder, _, names in sorted(os.walk(Path(moepad.__file__).parent, followlinks=True)):
        for name in sorted(name for name in names if name.endswith(".py")):
            digest.update(Path(folder, name).read_bytes())
    yield digest.hexdigest()


def cache_key(config: Any) -> str:
    from vllm.platforms import current_platform

    facts = {
        "config": config.model_config.hf_config.to_dict() | {"_name_or_path": ""},
        "flags": _flags(config),
        "settings": {k: v for k, v in os.environ.items() if _SETTINGS.fullmatch(k)},
        "versions": list(_versions()),
        "gpu": current_platform.get_device_name(),
    }
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()


def _environment() -> dict[str, str]:
    """On this worker's GPU alone, since the machine's others may be someone else's."""
    import torch
    from vllm.platforms import current_platform

    env = {k: v for k, v in os.environ.items() if not _OF_THIS_RANK.fullmatch(k)}
    if torch.cuda.is_available():
        name, index = current_platform.device_control_env_var, torch.cuda.current_device()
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
        [sys.executable, "-m", "moepad", "prove", "--json", *_arguments(config)],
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

    key = cache_key(config)
    passed = Path(envs.VLLM_CACHE_ROOT, "moepad", f"{key}.passed")
    if os.path.isfile(passed):
        return Judgement(RIGHT, "prove measured it right on an earlier start")
    found = once_for_the_node(key, lambda: _run(config))
    if found.verdict == RIGHT:
        with suppress(OSError):  # a read-only cache only costs the next start its time
            passed.parent.mkdir(parents=True, exist_ok=True)
            passed.touch()
    return found
