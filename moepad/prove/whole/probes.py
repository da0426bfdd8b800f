"""Watches the hidden states that enter and leave each attention, Mamba, MLP and MoE block.

At TP1 they are recorded. In the asked layout each is compared with its record, and then replaced by
it. So every layer is measured on the same input, rounding never adds up, and both engines choose
the same experts and the same tokens.
"""

import functools
import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import Module
from torch.utils._pytree import tree_leaves

from moepad.prove.results import LIMITS
from moepad.prove.whole.differences import Difference, ProbePoint
from moepad.shared.formats import is_a
from moepad.shared.layers import method_of

_FLOAT32_LIMIT = 1e-3
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_MOST_IN_A_DECODE = 64
_TIED_TOKENS = 0.05
"""The share of tokens for which two kernels may break a tie differently."""


Observer = Callable[[ProbePoint, torch.Tensor], None]
Records = dict[tuple[str, str, int], list[torch.Tensor]]
"""For each probe, a tensor for each call."""


def _blocks(model: Module) -> Iterator[tuple[str, Module, bool]]:
    """The modules that hold an output projection or routed experts, and whether they are routed."""
    owners: dict[str, bool] = {}
    for name, module in model.named_modules():
        is_routed = is_a(type(module), "MoERunner") or is_a(type(module), "FusedMoE")
        if is_routed or is_a(type(module), "RowParallelLinear"):
            owner = name.rpartition(".")[0]
            owners[owner] = owners.get(owner, False) or is_routed
    for name, is_routed in owners.items():
        # A shared expert may run on a stream of its own. Its MoE block is watched.
        parents = (each for each, routed in owners.items() if routed and each != name)
        if name and not ("share" in name and any(name.startswith(f"{p}.") for p in parents)):
            yield name, model.get_submodule(name), is_routed


def _bits(module: Module) -> int:
    """How many a block's kernels keep of their activations, at the worst."""
    bits = 16
    for part in module.modules():
        if str(getattr(part, "kv_cache_dtype", "auto")).startswith(("fp8", "nvfp4")):
            bits = min(bits, 8)
        if not (is_a(type(part), "LinearBase") or is_a(type(part), "RoutedExperts")):
            continue
        method = method_of(part)
        activations = str(getattr(getattr(method, "moe_quant_config", None), "quant_dtype", ""))
        if "Unquantized" not in type(method).__name__:
            is_fp4 = "fp4" in (activations if hasattr(part, "moe_config") else repr(method)).lower()
            # Weights that are quantised at load are rounded otherwise on each shard.
            bits = min(bits, 4 if is_fp4 or getattr(method, "uses_meta_device", False) else 8)
    return bits


def _watch(
    module: Module, method: str, probe: ProbePoint, hidden: int, observe: Observer, limit: float
) -> None:
    """`limit` is the inputs'."""
    original = getattr(module, method)
    signature = inspect.signature(original)

    def see(own: ProbePoint, values: Any, any_width: bool = False) -> None:
        for index, each in enumerate(tree_leaves(values)):
            is_states = torch.is_tensor(each) and each.dtype in _FLOATS and each.ndim > 1
            if is_states and len(each) and (any_width or each.shape[-1] % hidden == 0):
                observe(own._replace(place=own.place + index), each)

    @functools.wraps(original)
    def watched(*args: Any, **kwargs: Any) -> Any:
        given = dict(signature.bind(*args, **kwargs).arguments)
        buffer = given.pop("output", None)
        for index, (name, value) in enumerate(given.items()):
            see(ProbePoint(probe.module, "input", 100 * index, limit), value, "logits" in name)
        result = original(*args, **kwargs)
        see(probe, buffer if result is None else result, probe.side == "logits")
        return result

    setattr(module, method, watched)


def attach(model: Module, label: str, config: Any, observe: Observer) -> None:
    """`config` is the model's ModelConfig."""
    hidden, plain = config.get_hidden_size(), LIMITS[16]
    if config.dtype == torch.float32:
        plain = _FLOAT32_LIMIT
    for name, module, is_routed in _blocks(model):
        limit = plain if (bits := _bits(module)) == 16 else LIMITS[bits]
        chooses = is_routed or any("indexer" in child for child, _ in module.named_modules())
        probe = ProbePoint(label + name, "output", 0, limit, chooses)
        _watch(module, "forward", probe, hidden, observe, plain)
    # These take in what no block does: a draft's own projection, the last norm and the head.
    limit = plain if config.quantization is None else LIMITS[8]
    whose = label or "the "
    _watch(
        model, "forward", ProbePoint(f"{whose}model", "output", 0, limit), hidden, observe, plain
    )
    head = ProbePoint(f"{whose}head", "logits", 0, limit)
    _watch(model, "compute_logits", head, hidden, observe, plain)


def record(records: Records, probe: ProbePoint, tensor: torch.Tensor) -> None:
    records.setdefault(probe[:3], []).append(tensor.detach().to("cpu", copy=True))


def _finite(tensor: torch.Tensor) -> torch.Tensor:
    """Logits are minus infinity for the tokens that a draft lacks."""
    return torch.where(tensor == -torch.inf, 0, tensor.float())


class Comparison:
    """Of one rank with TP1. All the ranks of a TP group must make the same calls."""

    def __init__(self, records: Records, group: Any, splits_tokens: bool) -> None:
        self._records, self._group, self._splits_tokens = records, group, splits_tokens
        self._calls: Counter[tuple[str, str, int]] = Counter()
        self._found: dict[tuple[ProbePoint, str], list[tuple[torch.Tensor, torch.Tensor]]]
        self._found = defaultdict(list)

    def _readings(
        self, probe: ProbePoint, own: torch.Tensor, expected: torch.Tensor
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each way in which the ranks may hold a tensor: all that it stands for, and what this rank
        would then hold if it were right. The next probe shows whether the model reads it so."""
        rows, rank, ranks = len(expected), self._group.rank_in_group, self._group.world_size
        if probe.side == "logits" or ranks == 1:
            everyones = own[None]
        else:
            everyones = self._group.all_gather(own.contiguous(), 0).unflatten(0, (ranks, -1))
        if len(own) >= rows:
            copies = _finite(everyones[:, :rows])
            distances = (copies - _finite(expected)).flatten(1).norm(dim=1)
            yield copies[distances.argmax()], expected
            if len(copies) > 1:  # partial sums, which the next norm reduces
                yield copies.sum(0), expected * (rank == 0)
        if self._splits_tokens and len(everyones) > 1 and len(own) == -(-rows // ranks):
            share = expected[rank * len(own) : (rank + 1) * len(own)]
            yield _finite(everyones.flatten(0, 1)[:rows]), share

    def __call__(self, probe: ProbePoint, tensor: torch.Tensor) -> None:
        calls, call = self._records.get(probe[:3], []), self._calls[probe[:3]]
        self._calls[probe[:3]] += 1
        if call >= len(calls):
            return
        expected = calls[call].to(tensor.device)
        found = self._found[probe, "prefill" if len(expected) > _MOST_IN_A_DECODE else "decode"]
        values = _finite(expected)
        fits = tensor.shape[1:] == expected.shape[1:]
        if not (readings := list(self._readings(probe, tensor, expected)) if fits else []):
            found.append((torch.full_like(values, torch.inf).cpu(), values.cpu()))
            return
        whole, right = min(readings, key=lambda each: (each[0] - values).norm().nan_to_num(1e30))
        found.append(((whole - values).cpu(), values.cpu()))
        tensor[: len(right)] = right

    def missed(self) -> list[str]:
        """The modules that ran at TP1, and here less often."""
        keys = (key for key, calls in self._records.items() if self._calls[key] < len(calls))
        return list(dict.fromkeys(module for module, side, _ in keys if side != "input"))

    def differences(self) -> Iterator[Difference]:
        """In the order of the first step."""
        for (probe, step), pairs in self._found.items():
            wrong, expected = (
                torch.cat([each.reshape(-1, each.shape[-1]) for each in side])
                for side in zip(*pairs, strict=True)
            )
            if probe.chooses and wrong.isfinite().all():
                tied = wrong.norm(dim=1).topk(round(len(wrong) * _TIED_TOKENS)).indices
                wrong[tied] = 0
            sizes = expected.square().mean(0).clamp(min=float(expected.square().mean()) + 1e-30)
            errors = (wrong.square().mean(0) / sizes).sqrt()
            yield Difference(probe, step, float(errors.max()), int(errors.argmax()))
