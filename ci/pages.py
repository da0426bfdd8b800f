"""Pages of the manual of which a script writes a section."""

from collections.abc import Iterable
from pathlib import Path


def rewrite_section(page: Path, lines: Iterable[str]) -> None:
    """From the `##` heading that `lines` start with, to the next one."""
    section = "\n".join(lines) + "\n"
    heading = section.partition("\n")[0]
    above, _, rest = page.read_text().partition(f"\n{heading}\n")
    _, mark, below = rest.partition("\n## ")
    page.write_text(f"{above}\n{section}{mark}{below}")
