"""The benchmark's results as Markdown."""

from collections.abc import Iterator
from typing import Any

from tools.bench import decode_tables, speed

_COUNTS = ("allocations", "bytes_copied", "peak_bytes")


def _times(title: str, other: str, samples: dict[int, Any]) -> Iterator[str]:
    yield f"\n{title}\n\n| Tokens | Ours, µs | {other}, µs | Ratio (quartiles) |\n|---|---|---|---|"
    for tokens, sample in samples.items():
        low, middle, high = sample["ratio_quartiles"]
        times = f"{sample['ours_us']:.1f} | {sample['theirs_us']:.1f}"
        yield f"| {tokens} | {times} | {middle:.3f} ({low:.3f} to {high:.3f}) |"


def _memory(found: dict[str, Any]) -> Iterator[str]:
    upstream = found["upstream"]
    name = f"vLLM {upstream['versions']['vllm']}" if upstream else "Upstream"
    yield "\nAllocations / bytes copied / peak bytes, for one call\n"
    yield f"| Path | Tokens | Ours | The report's patch | {name} |\n|---|---|---|---|---|"
    for path, variants in found["memory"].items():
        for tokens in variants["ours"]:
            rows = [variants["ours"], variants["report"]]
            rows += [upstream["memory"][path]["ours"]] if upstream else []
            cells = [" / ".join(f"{row[tokens][count]:,}" for count in _COUNTS) for row in rows]
            yield f"| {path} | {tokens} | {' | '.join([*cells, 'not measured'][:3])} |"


def aiter_pad(found: dict[str, Any]) -> Iterator[str]:
    tables = {"aiter_pad": "the installed table", "aiter_pad_pinned": "the faulty kernels pinned"}
    for key, table in tables.items():
        for size, samples in (found[key] or {}).items():
            title = f"AITER with {table}, {size} live columns, declaring 0"
            yield from _times(title, "With the pad", samples)
            yield ""
            for tokens, sample in samples.items():
                yield f"- Ran at {tokens}: {', '.join(sample['kernels']) or 'AITER did not say'}"


def _aiter(found: dict[str, Any]) -> Iterator[str]:
    check = found["zero_fill"]
    low, middle, high = check["ratio_quartiles"]
    times = f"{check['ours_us'] / 1e3:.2f} ms of a {check['theirs_us'] / 1e3:.0f} ms load"
    yield f"\nZero-fill check: {times}, {middle:.2%} ({low:.2%} to {high:.2%})."
    yield from aiter_pad(found)
    if not found["aiter_pad"]:
        yield "\nAITER with and without the pad: not measured (needs an MI355X)."


def lines(found: dict[str, Any]) -> Iterator[str]:
    """Leaves out what was not measured: what --counts-only and --only skip, and a retired fix."""
    versions = found["versions"]
    yield f"{found['device']}, vLLM {versions['vllm']}, torch {versions['torch']}."
    if found.get("memory"):
        yield from _memory(found)
    if "finalize" in found:
        yield from _times(
            "finalize-width, empty expert kernel", "The report's patch", found["finalize"]
        )
        yield from _times("An unaffected layer, empty expert kernel", "Stock", found["unaffected"])
    if "zero_fill" in found:
        yield from _aiter(found)
    yield from decode_tables.tables(found)
    if "alignment" in found:
        yield from speed.tables(found["alignment"])
