"""Prints the variables that make AITER, FlyDSL and Triton keep their kernels under FOLDER.

AITER builds inside its own package. Sent elsewhere, it no longer sees the kernels that its image
came with, so those are linked in. Each AITER gets a folder of its own: it would load another's
kernels without a word, and a run would then test those.
"""

import hashlib
import shutil
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path


def _identity(package: Path) -> str:
    digest = hashlib.sha256(metadata.version("torch").encode())
    for root in (package, package.with_name("aiter_meta"), package.with_name("csrc")):
        for file in sorted(root.rglob("*")):
            if file.is_file() and "__pycache__" not in file.parts:
                facts = file.stat()
                digest.update(f"{file} {facts.st_size} {facts.st_mtime_ns}".encode())
    return digest.hexdigest()[:16]


def variables(folder: Path) -> dict[str, Path]:
    found = {"TRITON_CACHE_DIR": folder / "triton"}
    spec = find_spec("aiter")
    if spec is None or spec.origin is None:
        return found
    package = Path(spec.origin).parent
    own = folder / f"aiter-{_identity(package)}"
    jit, flydsl = own / "jit", own / "flydsl"
    jit.mkdir(parents=True, exist_ok=True)
    for module in (package / "jit").glob("*.so"):
        if not (link := jit / module.name).is_symlink() and not link.exists():
            link.symlink_to(module)
    if (built := package / "jit/flydsl_cache").is_dir() and not flydsl.exists():
        shutil.copytree(built, flydsl)
    return found | {"AITER_JIT_DIR": jit, "FLYDSL_RUNTIME_CACHE_DIR": flydsl}


if __name__ == "__main__":
    for name, path in variables(Path(sys.argv[1]).resolve()).items():
        print(f"{name}={path}")
