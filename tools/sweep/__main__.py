"""Installs each official vLLM wheel in turn, runs the cpu lane, and writes up the results."""

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from moepad.matrix.cases import select
from moepad.preflight.releases import KNOWN
from tools import RESULTS, ROOT
from tools.sweep import table

WORK = ROOT / ".sweep"
REPORTS = WORK / "reports"
RELEASES = tuple(KNOWN.values())
NEWEST = "newest"
_LOAD_PATHS = ("load_paths", "fail_closed", "pad_experts", "around_padded_heads")
_OF_THE_NEWEST = ("guarded_engines", "other_loads", "converted_shards", "drafts", "decode_kernel")
COMMANDS = {
    "verify": ("-m", "moepad", "verify", "--lane", "cpu", "--json"),
    "preflight": ("-m", "tools.compare", "--json"),
    "status": ("-m", "moepad", "status", "--json"),
    "load-paths": (
        *("-m", "pytest", "--quiet"),
        *(str(ROOT / f"tests/load_fix/test_{name}.py") for name in _LOAD_PATHS),
    ),
    "guard": (
        *("-m", "pytest", "--quiet"),
        *(str(ROOT / f"tests/load_fix/test_{name}.py") for name in _OF_THE_NEWEST),
        str(ROOT / "tests/rocm_fix/test_aiter_intermediate_pad.py"),
    ),
    "engines": ("-m", "pytest", "--quiet", str(ROOT / "tests/load_fix/test_architectures.py")),
}
# `make test` runs these on the pinned release too.
ONLY_ON = {
    "load-paths": (RELEASES[0], RELEASES[-1], NEWEST),
    "guard": (RELEASES[-1], NEWEST),
    "engines": (*RELEASES[::3], RELEASES[-1], NEWEST),
}
SERVERS = {
    "servers": (
        *COMMANDS["verify"],
        *(case.id for case in select(servers=True) if case.server and not case.in_vllm),
    )
}
# One more release, with a torch of its own, then still fits in 40 GB.
CACHE_LIMIT = 24 * 2**30


def _install(uv: str, release: str, folder: Path) -> Path:
    cache = WORK / "cache"
    if sum(file.lstat().st_size for file in cache.rglob("*")) > CACHE_LIMIT:
        shutil.rmtree(cache)
    env = {"UV_CACHE_DIR": str(cache), **os.environ}
    shutil.rmtree(folder, ignore_errors=True)  # what an interrupted sweep left
    python = folder / "bin/python"
    wanted = "vllm" if release == NEWEST else f"vllm=={release}"
    ours = ("--reinstall-package=vllm-moepad", ".[test]")
    for args in (
        ("venv", "--python", sys.executable, str(folder)),
        ("pip", "install", "--python", str(python), wanted, *ours),
    ):
        subprocess.run([uv, "--quiet", *args], check=True, env=env, cwd=ROOT)
    return python


def _run(python: Path, args: Sequence[str], log: Path) -> dict[str, Any]:
    """The command's exit code, and its JSON if it prints that."""
    env = {k: v for k, v in os.environ.items() if not k.startswith(("VLLM_", "PYTHONDONT"))}
    folder = ROOT if "tools.compare" in args else WORK  # the others must use the wheel
    with log.open("w") as file:
        output = subprocess.PIPE if "--json" in args else file
        done = subprocess.run([python, *args], stdout=output, stderr=file, env=env, cwd=folder)
    return {**json.loads(done.stdout or "{}"), "exit": done.returncode}


def sweep_one(uv: str, release: str, commands: Mapping[str, Sequence[str]]) -> None:
    """Keeps each command's result. The environment goes, whatever happens."""
    folder, report = WORK / "env", REPORTS / f"{release}.json"
    in_part = not COMMANDS.keys() <= commands.keys()
    found = json.loads(report.read_text()) if in_part and report.exists() else {}
    report.unlink(missing_ok=True)
    try:
        python = _install(uv, release, folder)
        with ThreadPoolExecutor(2) as pool:  # one fills the cores while the other imports or waits
            running = {
                name: pool.submit(_run, python, args, REPORTS / f"{release}-{name}.log")
                for name, args in commands.items()
                if release in ONLY_ON.get(name, [release])
            }
        found |= {name: future.result() for name, future in running.items()}
        report.write_text(json.dumps(found, indent=1))
        exits = (f"{name}: exit {found[name]['exit']}" for name in found)
        print(release, *exits, sep="  ", flush=True)
    except subprocess.CalledProcessError:
        print(release, "could not be installed")
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="make sweep", description=__doc__)
    parser.add_argument("releases", nargs="*", help="rerun only these; the rest keep their results")
    parser.add_argument("--newest", action="store_true", help="also take the newest release")
    parser.add_argument("--serve", action="store_true", help="also start whole `vllm serve` runs")
    parser.add_argument("--only", choices=COMMANDS, action="append", help="rerun only this part")
    parser.add_argument("--uv", default="uv", help="the uv executable")
    args = parser.parse_args()
    if not (uv := shutil.which(args.uv)):
        parser.error(f"{args.uv} was not found; `make sweep` installs it")
    REPORTS.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(ROOT / "build", ignore_errors=True)
    chosen = [*(args.releases or RELEASES), *([NEWEST] if args.newest else [])]
    commands = {name: COMMANDS[name] for name in args.only or COMMANDS}
    for release in chosen:
        sweep_one(os.path.abspath(uv), release, (commands | SERVERS) if args.serve else commands)
    names = dict.fromkeys([*RELEASES, *chosen])
    return table.write(RESULTS / "releases.md", [REPORTS / f"{name}.json" for name in names])


if __name__ == "__main__":
    sys.exit(main())
