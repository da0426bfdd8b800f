"""Pages of the manual whose last section a script writes."""

from collections.abc import Iterable
from pathlib import Path


def rewrite_last_section(page: Path, lines: Iterable[str]) -> None:
    """From the heading that `lines` start with, to the page's end."""
    section = "\n".join(lines) + "\n"
    heading = section.partition("\n")[0]
    above = page.read_text().partition(f"\n{heading}\n")[0]
    page.write_text(f"{above}\n{section}")
