"""What only developers run. It is not in the wheel: use `python -m tools.NAME` in a checkout."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "docs/results"
STORED = ROOT / "tests/stored"
