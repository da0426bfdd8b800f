"""Lets a wrapper name the parameters that it reads, wherever a release has put them."""

import functools
from collections.abc import Callable, Sequence
from inspect import BoundArguments, Parameter, Signature, signature
from typing import Any

from moepad.shared.fix import Function


def _with_first(real: Signature, reads: Sequence[str]) -> Signature:
    """Every other parameter goes by keyword, and so does the tuple of any `*args`."""
    first = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in reads]
    rest = [each for name, each in real.parameters.items() if name not in reads]
    kinds: dict[object, Any] = {Parameter.VAR_KEYWORD: Parameter.VAR_KEYWORD}
    others = [
        Parameter(
            each.name,
            kinds.get(each.kind, Parameter.KEYWORD_ONLY),
            default=() if each.kind is Parameter.VAR_POSITIONAL else each.default,
        )
        for each in rest
    ]
    return Signature([*first, *others])


def _translated(function: Function, given: Signature, taken: Signature) -> Function:
    """It is called as `given` says, and calls `function` as `taken` says."""

    def translate(*args: Any, **kwargs: Any) -> Any:
        call = given.bind(*args, **kwargs)
        call.apply_defaults()
        same = BoundArguments(taken, call.arguments)
        return function(*same.args, **same.kwargs)

    return translate


def wrapped(
    original: Function, reads: Sequence[str], wrap: Callable[[Function], Function]
) -> Function:
    """`wrap(original)`, for a wrapper that takes `reads` to be the original's first parameters.

    Where they are, as in most releases, nothing stands between the two.
    """
    real = signature(original)
    if tuple(real.parameters)[: len(reads)] == tuple(reads):
        return wrap(original)
    seen = _with_first(real, reads)
    as_seen: Any = functools.wraps(original)(_translated(original, seen, real))
    as_seen.__signature__ = seen
    return _translated(wrap(as_seen), real, seen)
