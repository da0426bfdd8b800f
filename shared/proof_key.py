"""What a proof holds for: the model's config and flags, the settings, the libraries and the GPU."""

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import moepad
from moepad.shared.live_config import serve_flags
from moepad.shared.settings import DRY_RUN, GUARD, STRICT

_PACKAGES = (
    "vllm vllm-moepad torch triton flashinfer-python amd-aiter humming-kernels deep-gemm "
    "compressed-tensors amd-quark transformers"
)
# Not every VLLM_* variable: some hold a port, a rank or a random name.
_SETTINGS = re.compile(
    r"AITER_.*|VLLM_.*(MOE|AITER|ROCM|FLASHINFER|GEMM|MARLIN|HUMMING|CUTLASS|TRITON|FP4|FP8|QUANT"
    r"|INVARIANT|PLUGINS|TUNED).*"
)
_CHANGE_NO_LAYER = (GUARD, STRICT, DRY_RUN)
_ONLY_NAME_THE_CONFIG = ("revision", "hf-config-path", "hf-overrides")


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


def _without_paths(table: dict[str, Any]) -> dict[str, Any]:
    return {
        str(key): _without_paths(value) if isinstance(value, dict) else value
        for key, value in table.items()
        if key != "_name_or_path"
    }


def variables() -> dict[str, str]:
    """Those of this process that bear on a proof."""
    names = sorted(filter(_SETTINGS.fullmatch, os.environ))
    return {name: os.environ[name] for name in names if name not in _CHANGE_NO_LAYER}


def install_facts() -> dict[str, Any]:
    from vllm.platforms import current_platform

    gpu = current_platform.get_device_name()
    return {"settings": variables(), "versions": list(_versions()), "gpu": gpu}


def proof_key(config: Any, other_flags: Collection[str] = ()) -> str:
    """`config` is a VllmConfig. The key is the same whatever the `other_flags` are."""
    draft = config.speculative_config
    models = filter(None, (config.model_config, draft and draft.draft_model_config))
    left_out = (*_ONLY_NAME_THE_CONFIG, *other_flags)
    flags = {name: value for name, value in serve_flags(config).items() if name not in left_out}
    facts = {
        "configs": [_without_paths(model.hf_config.to_dict()) for model in models],
        "flags": flags | {"speculative-config": draft and draft.method},
        **install_facts(),
    }
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()
