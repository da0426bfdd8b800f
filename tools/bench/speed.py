"""Reads the slowest ranks' times: the ratios, and their tables."""

from collections.abc import Iterable, Iterator
from statistics import geometric_mean
from typing import Any

from tools.bench.layouts import DECODE, PROFILED, TOKENS

MARGIN = 1.1
"""How many times as fast a variant must be to count as a win."""
_SHOWN = (1, 8, 64, 256, 4096)
EP = ("ep", "ep-triton", "ep-deep-gemm")
"""Stock expert parallelism: on the kernel that vLLM picks, and on those that one can name."""
_SPELLED = {"DEEPGEMM": "DeepGEMM", "FLASHINFER_CUTLASS": "FlashInfer"}


class Timed:
    """One entry of the benchmark's `alignment`."""

    def __init__(self, entry: dict[str, Any]) -> None:
        self.entry, self.acts, self.marlin = entry, entry["acts"], entry["marlin"]
        quant, _, _, gpus = entry["layer"]
        self.format = "block FP8" if quant == "fp8-block" else "int4"
        self.title = f"{entry['model']} {self.format}, {gpus} GPUs" + (
            ", Marlin" if self.marlin else ""
        )

    def us(self, tokens: int, *variants: str, key: str = "us") -> float:
        """The time of the fastest of those variants that run. NaN if none does."""
        times = self.entry[key][str(tokens)]
        return float(min(filter(None, map(times.get, variants)), default="nan"))

    def gain(self, rivals: Iterable[str], tokens: Iterable[int] = DECODE) -> float:
        """How many times as fast `fast` is as the fastest of the rivals at each batch size."""
        return geometric_mean(self.us(n, *rivals) / self.us(n, "fast") for n in tokens)

    @property
    def over_tp(self) -> float:
        return self.gain(["default"])

    @property
    def over_stock(self) -> float:
        return self.gain(["stock", *EP])

    @property
    def over_stock_in_prefill(self) -> float:
        return self.gain(["stock", *EP], TOKENS[-1:])

    @property
    def least_over_tp(self) -> float:
        return self.least_over("default")

    def least_over(self, rival: str) -> float:
        return min(self.ratios("fast", [rival], TOKENS))

    def ratios(self, variant: str, rivals: Iterable[str], tokens: Iterable[int]) -> list[float]:
        """As `gain`, for any variant, at each batch size and with either routing."""
        return [
            self.us(n, *rivals, key=key) / self.us(n, variant, key=key)
            for n in tokens
            for key in ("us", "uniform_us")
        ]

    def wins(self, variant: str, *rivals: str) -> list[int]:
        return [n for n in TOKENS if min(self.ratios(variant, rivals, [n])) >= MARGIN]


def spans(tokens: Iterable[int]) -> str:
    """Neighbours among the measured batch sizes are joined."""
    runs: list[list[int]] = []
    for n in tokens:
        if runs and TOKENS.index(n) == TOKENS.index(runs[-1][-1]) + 1:
            runs[-1][1:] = [n]
        else:
            runs.append([n])
    return " and ".join(" to ".join(map(str, run)) for run in runs)


def table(title: str, header: str, rows: Iterable[Iterable[str]]) -> Iterator[str]:
    yield f"\n## {title}\n\n| {header} |\n" + "|---" * (header.count("|") + 1) + "|"
    yield from (f"| {' | '.join(row)} |" for row in rows)


def _kernel_name(backend: str) -> str:
    return _SPELLED.get(backend, backend.title())


def _by_ep_kernel(timed: Timed) -> Iterator[str]:
    yield timed.title
    for variant in EP:
        times = " / ".join(f"{timed.us(n, variant):.0f}" for n in _SHOWN)
        yield f"{_kernel_name(timed.entry['backends'][variant])}: {times}"


def _ratios(timed: Timed) -> Iterator[str]:
    backends, widths = timed.entry["backends"], timed.entry["widths"]
    kernel = {each: f"{backends[each].title()} {widths[each]}" for each in ("default", "fast")}
    yield from (timed.title, kernel["default"], _kernel_name(backends["ep"]))
    if timed.acts:
        yield from (kernel["fast"], f"{timed.over_tp:.2f}", f"{timed.least_over_tp:.2f}")
        yield f"{timed.over_stock:.2f}"
        yield f"{timed.over_stock_in_prefill:.2f}"
    else:
        yield from ("does not act", "", "", "", "")
    yield spans(timed.wins("hybrid", "default", "fast", *EP))


def _against_hand_work(timed: Timed) -> Iterator[str]:
    yield timed.title
    for variant in ("tuned", "widened"):
        if timed.entry["kernels"][variant] is None:
            yield from ("stock refuses TP", "")
        else:
            yield f"{timed.gain([variant]):.2f}"
            yield f"{timed.least_over(variant):.2f}"
    held = timed.entry["bytes"]
    yield " / ".join(f"{held[variant] / held['default']:.2f}" for variant in ("fast", "widened"))


def _times(timed: Timed) -> Iterator[str]:
    def cell(key: str, *variants: str) -> str:
        return " / ".join(f"{timed.us(n, *variants, key=key):.0f}" for n in _SHOWN)

    mended = timed.entry["kernels"]["stock"] is None
    yield from (
        timed.title,
        cell("us", "default") + (" (mended)" if mended else ""),
        cell("us", *EP),
    )
    yield from (cell("us", "fast") if timed.acts else "", cell("us", "hybrid"))
    yield from (cell("floor_us", "fast"), cell("floor_us", "ep"))


def _profile(timed: Timed) -> Iterator[str]:
    yield timed.title
    for tokens, kernels in zip(PROFILED, timed.entry["profile"], strict=True):
        gemms = sum(us for name, us in kernels.items() if "Marlin" in name or "moe_kernel" in name)
        floor = timed.us(tokens, "fast", key="floor_us")
        yield f"{floor:.0f} / {gemms:.0f} / {sum(kernels.values()) - gemms:.0f}"


def tables(entries: list[dict[str, Any]]) -> Iterator[str]:
    layouts = [Timed(entry) for entry in entries]
    bandwidth = max(entry["bytes_per_us"] for entry in entries) / 1e6
    yield "\n## Widths and tiles\n\nFrom here on, `fast` is without its decode kernel."
    yield f"The measured bandwidth is {bandwidth:.2f} TB/s."
    yield from table(
        "How many times as fast `fast` is",
        "Layer | TP: kernel and width | EP | `fast` | Over TP, 1 to 64 | Over TP, at worst | "
        "Over the better stock layout, 1 to 64 | The same at 4096 | The hybrid wins at",
        map(_ratios, layouts),
    )
    yield from table(
        "The same, against tuned tiles and a widened checkpoint",
        "Layer | Over tuned TP, 1 to 64 | At worst | Over widened, 1 to 64 | At worst | "
        "Memory over TP's: `fast` / widened",
        (_against_hand_work(timed) for timed in layouts if timed.acts),
    )
    yield from table(
        f"Microseconds at {' / '.join(map(str, _SHOWN))} tokens, with skewed routing",
        "Layer | TP | Stock EP | `fast` | Hybrid | Floor of `fast` or TP | Floor of EP",
        map(_times, layouts),
    )
    yield from table(
        "Stock EP on each kernel, at the same tokens, with skewed routing",
        "Layer | By default | With `--moe-backend triton` | With `--moe-backend deep_gemm`",
        (_by_ep_kernel(timed) for timed in layouts if timed.entry["backends"].keys() >= set(EP)),
    )
    yield from table(
        "Profile of `fast`: the floor / the two GEMMs / all other kernels, in microseconds",
        "Layer | " + " | ".join(f"At {tokens}" for tokens in PROFILED),
        (_profile(timed) for timed in layouts if timed.acts),
    )
