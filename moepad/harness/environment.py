"""What is installed here, found without importing any of it into the command's process."""

from importlib import metadata
from importlib.util import find_spec

from moepad.shared.errors import UndeterminedError

_DISTRIBUTIONS = {
    "moepad": "vllm-moepad",
    "vllm": "vllm",
    "torch": "torch",
    "flashinfer": "flashinfer-python",
    "aiter": "amd-aiter",
}


def installed(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def versions() -> dict[str, str | None]:
    return {name: installed(distribution) for name, distribution in _DISTRIBUTIONS.items()}


def versions_in_a_rank(rank: int, folder: object) -> dict[str, str | None]:
    """A vLLM on PYTHONPATH may have no metadata of its own, so it is asked itself."""
    import vllm

    return versions() | {"vllm": vllm.__version__}


def require_vllm() -> None:
    if find_spec("vllm") is None or not installed("torch"):
        raise UndeterminedError(
            "vLLM is not installed in this Python environment. Install vllm-moepad beside the "
            "vLLM that you serve with. (`moepad check` needs no vLLM.)"
        )


def require_aiter() -> None:
    # Both unpack into `aiter/`, so PyPI's overwrites AMD's even when that is installed too.
    if wrong := installed("aiter"):
        raise UndeterminedError(
            f"the installed `aiter` {wrong} is PyPI's package for async iterators, not AMD's "
            "kernels. Run `pip uninstall aiter`, and use vLLM's ROCm image or build `amd-aiter` "
            "from https://github.com/ROCm/aiter."
        )
    if find_spec("aiter") is None:
        raise UndeterminedError(
            "AMD's AITER (`amd-aiter`) is not installed. Use vLLM's ROCm image; "
            "`pip install aiter` fetches an unrelated package."
        )


def require_flashinfer() -> None:
    if find_spec("flashinfer") is None:
        raise UndeterminedError("FlashInfer is not installed. Install `flashinfer-python`.")
