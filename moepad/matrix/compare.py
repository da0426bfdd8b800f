"""Compares a group's outputs with the reference."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from moepad.harness.compat import A4W4_VARIABLE
from moepad.harness.results import Outcome
from moepad.matrix.job import BEFORE_RELOAD, Job, Output, Summary

# Limits on a token's error, relative to its norm. One dropped block of 32 of 2880 columns is 0.1.
BF16_TOLERANCE = 0.02
FP8_TOLERANCE = 0.06
FP4_TOLERANCE = 0.25
_TOKENS = 256
"""Compared at a time, in float64."""


def tolerance(job: Job) -> float:
    """Stand-ins keep activations in float32. Real kernels quantise them between the GEMMs."""
    case = job.case
    if not job.lane.real:
        return BF16_TOLERANCE
    if (
        case.backend == "marlin" or case.experts.quant == "bf16"
    ):  # keeps 16 bits, whatever the checkpoint says
        return BF16_TOLERANCE
    if case.experts.quant in ("nvfp4", "quark-w4a4") or case.experts.situ:
        return FP4_TOLERANCE
    if A4W4_VARIABLE in case.env:
        return FP4_TOLERANCE
    fp8 = case.vendor == "amd" or case.mxfp8 or case.experts.encoding.values == "fp8"
    return FP8_TOLERANCE if fp8 else BF16_TOLERANCE


def token_errors(values: Any, expected: Any) -> Any:
    from numpy import errstate
    from numpy.linalg import norm

    with errstate(all="ignore"):
        return norm(values.astype("float64") - expected, axis=1) / norm(expected, axis=1)


def digest(output: Output) -> bytes:
    if output.summary:
        return output.summary.digest
    return hashlib.sha256(output.values.tobytes()).digest()


def summarise(output: Output, expected: Mapping[tuple[int, int], Any]) -> Summary:
    import numpy

    if output.summary:
        return output.summary
    values, reference = output.values, expected[output.batch, output.dp_rank]
    summary = Summary(values.shape, digest(output), bool(numpy.isfinite(values).all()))
    if not (summary.finite and len(values) and values.shape == reference.shape):
        return summary
    parts = (slice(first, first + _TOKENS) for first in range(0, len(values), _TOKENS))
    errors = numpy.concatenate([token_errors(values[part], reference[part]) for part in parts])
    return replace(summary, worst_error=float(errors.max()), worst_token=int(errors.argmax()))


def judge(
    outputs: Sequence[Output], expected: Mapping[tuple[int, int], Any], limit: float
) -> Outcome:
    worst, where, with_nan, nan_tokens = 0.0, "", set(), set()
    for output in outputs:
        reference, found = expected[output.batch, output.dp_rank], summarise(output, expected)
        place = f"{output.mode}, DP rank {output.dp_rank}, batch of {len(reference)}"
        if found.shape != reference.shape:
            return Outcome("wrong", f"shape {found.shape}, not {reference.shape} ({place})")
        if not found.finite:
            with_nan.add((output.mode, output.run))
            nan_tokens.add(len(reference))
        elif found.worst_error > worst:
            worst, where = found.worst_error, f"token {found.worst_token}, {place}"
    runs = len({(output.mode, output.run) for output in outputs if output.mode != BEFORE_RELOAD})
    count = f"NaN in {len(with_nan)} of {runs} {'run' if runs == 1 else 'runs'}"
    if with_nan:
        return Outcome("nan", count, None, runs, len(with_nan), nan_tokens=sorted(nan_tokens))
    if not outputs:
        return Outcome("wrong", "no output")
    if worst > limit:
        return Outcome("wrong", f"off by {worst:.1%} ({where})", worst, runs)
    repeated = any(output.run for output in outputs)
    return Outcome("ok", f"within {worst:.1%}" + (f", {count}" if repeated else ""), worst, runs)


def identical(ours: Sequence[Output], theirs: Sequence[Output]) -> bool:
    return list(map(digest, ours)) == list(map(digest, theirs))
