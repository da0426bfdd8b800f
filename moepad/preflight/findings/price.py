"""What a layout costs whose dense layers, vocabulary or heads are padded."""

from dataclasses import replace
from typing import NamedTuple

from moepad.preflight.findings.advice import why_not_possible
from moepad.preflight.findings.assess import Assessment, Verdict, assess
from moepad.preflight.inputs.files import Json
from moepad.preflight.inputs.layout import Layout
from moepad.preflight.rules import memory
from moepad.preflight.rules.around import misfits
from moepad.shared.plan import WHOLE_MODEL


class Holding(NamedTuple):
    """What the fullest GPU holds."""

    layout: Layout
    weights_gib: float
    kv_kib: float
    """For each token."""

    def to_json(self) -> Json:
        sizes = {"weights_gib": self.weights_gib, "kv_kib_per_token": self.kv_kib}
        figures = {name: round(size, 3) for name, size in sizes.items()}
        return {"flags": self.layout.flags, "gpus": self.layout.gpus, **figures}


class Price(NamedTuple):
    padded: Holding
    unpadded: Holding | None
    """The nearest TP size that needs no padding of those layers."""

    def __str__(self) -> str:
        own, other = self
        words = (
            f"each GPU holds about {own.weights_gib:.1f} GiB of weights, and {own.kv_kib:.1f} KiB "
            "of KV cache for each token"
        )
        if other is None:
            return words
        return (
            f"{words}; {other.layout.name}, the nearest layout without that padding, holds "
            f"{other.weights_gib:.1f} GiB and {other.kv_kib:.1f} KiB"
        )

    def to_json(self) -> Json:
        return self.padded.to_json() | {"unpadded": self.unpadded and self.unpadded.to_json()}


def holding(result: Assessment) -> Holding | None:
    d = result.d
    if not (d.model.around.heads and d.model.around.vocab):
        return None
    return Holding(d.layout, result.weights_gib, memory.kv_bytes(d) / 2**10)


def _nearest_unpadded(result: Assessment) -> Holding | None:
    d = replace(result.d, memory=None)
    for tp in sorted(range(1, 2 * d.layout.tp), key=lambda size: abs(size - d.layout.tp)):
        layout = d.layout._replace(tp=tp)
        other = replace(d, serve=d.serve._replace(layout=layout))
        if not why_not_possible(d, layout) and not any(misfits(other)):
            found = assess(other)
            if found.verdict in (Verdict.CLEAN, Verdict.MENDED):
                return holding(found)
    return None


def price_of(result: Assessment) -> Price | None:
    """None where none of those layers is padded, or the config lacks their sizes."""
    padded = any(f.id in WHOLE_MODEL and f.handled for f in result.findings)
    own = holding(result) if padded else None
    return own and Price(own, _nearest_unpadded(result))
