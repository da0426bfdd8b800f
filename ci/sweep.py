"""Installs each official vLLM wheel in turn, runs the cpu lane, and writes docs/releases.md."""

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))  # this runs before anything is installed

from moepad.matrix.cases import select  # noqa: E402
from moepad.preflight.releases import KNOWN  # noqa: E402

WORK = ROOT / ".sweep"
REPORTS = WORK / "reports"
RELEASES = tuple(KNOWN.values())
NEWEST = "newest"
COMMANDS = {
    "verify": ("-m", "moepad", "verify", "--lane", "cpu", "--json"),
    "status": ("-m", "moepad", "status", "--json"),
    "preflight": (str(ROOT / "ci/compare_preflight.py"), "--json"),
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
    python = folder / "bin/python"
    wanted = "vllm" if release == NEWEST else f"vllm=={release}"
    for args in (
        ("venv", "--clear", "--python", sys.executable, str(folder)),
        ("pip", "install", "--python", str(python), wanted, "--reinstall-package=vllm-moepad", "."),
    ):
        subprocess.run([uv, "--quiet", *args], check=True, env=env, cwd=ROOT)
    return python


def sweep_one(uv: str, release: str, commands: Mapping[str, Sequence[str]]) -> None:
    """Keeps each command's exit code and JSON. The environment goes, whatever happens."""
    folder, report = WORK / "env", REPORTS / f"{release}.json"
    in_part = not COMMANDS.keys() <= commands.keys()
    found = json.loads(report.read_text()) if in_part and report.exists() else {}
    report.unlink(missing_ok=True)
    env = {k: v for k, v in os.environ.items() if not k.startswith(("VLLM_", "PYTHONDONT"))}
    try:
        python = _install(uv, release, folder)
        with open(REPORTS / f"{release}.log", "w") as log:
            for name, args in commands.items():
                done = subprocess.run(
                    [python, *args], stdout=subprocess.PIPE, stderr=log, env=env, cwd=WORK
                )
                data: dict[str, Any] = json.loads(done.stdout or "{}")
                found[name] = {**data, "exit": done.returncode}
        report.write_text(json.dumps(found, indent=1))
        print(release, *(f"{name}: exit {found[name]['exit']}" for name in found), sep="  ")
    except subprocess.CalledProcessError:
        print(release, "could not be installed")
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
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
    chosen = [*(args.releases or RELEASES), *[NEWEST] * args.newest]
    commands = {name: COMMANDS[name] for name in args.only or COMMANDS}
    for release in chosen:
        sweep_one(os.path.abspath(uv), release, (commands | SERVERS) if args.serve else commands)
    names = dict.fromkeys([*RELEASES, *chosen])
    table = [sys.executable, str(ROOT / "ci/sweep_table.py"), str(ROOT / "docs/releases.md")]
    return subprocess.run([*table, *(str(REPORTS / f"{name}.json") for name in names)]).returncode


if __name__ == "__main__":
    sys.exit(main())
