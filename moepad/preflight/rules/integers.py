"""How vLLM serves GPTQ, AWQ and compressed-tensors integers with 16-bit activations."""

from math import gcd

from moepad.preflight.errors import NoBackendError, NotModelledError, SizeRefusedError
from moepad.preflight.names import Backend, Chip, Format, Method, Request
from moepad.preflight.rules.deployment import Deployment
from moepad.preflight.rules.kernels import HUMMING, MARLIN
from moepad.shared.plan import refined_blocks_overrun

FINEST_GROUP = 32
_REQUESTS = {
    Request.MARLIN: Backend.MARLIN,
    Request.TRITON: Backend.TRITON,
    Request.HUMMING: Backend.HUMMING,
}


def _marlin_takes(d: Deployment) -> bool:
    group = d.quant.group or 1
    multiple = max(group, 64) if d.release == 24 or d.quant.auto_round else group
    return not d.gpu.rocm and d.hidden % 128 == 0 and d.shard % multiple == 0


def _humming_takes(d: Deployment) -> bool:
    """compressed-tensors names its scheme in full only for 4 bits in groups of 32. Humming takes
    that from 0.29, and any other only if it is symmetric."""
    if d.quant.method is not Method.COMPRESSED_TENSORS:
        return True
    if (d.quant.format, d.quant.group) == (Format.INT4, 32):
        return d.release >= 29
    return not d.quant.zeros


def _only_marlin_has_zero_points(d: Deployment) -> bool:
    return d.quant.zeros and d.quant.method is Method.COMPRESSED_TENSORS and d.release < 29


def falls_back(d: Deployment) -> bool:
    """Whether GPTQ or AWQ goes to the method that halves its groups until they fit."""
    asked = d.serve.quantization == "moe_wna16"
    return d.quant.method in (Method.GPTQ, Method.AWQ) and (asked or not _marlin_takes(d))


def misplaces_zero_points(d: Deployment) -> bool:
    return d.quant.zeros and falls_back(d) and d.layout.shards > d.layout.tp


def overruns_halved_groups(d: Deployment) -> bool:
    fine = gcd(d.quant.group, d.shard, d.hidden)
    sizes = (d.hidden, d.built_intermediate, d.layout.shards)
    return falls_back(d) and refined_blocks_overrun(*sizes, fine, d.quant.group // fine)


def _require_groups(d: Deployment) -> None:
    group = d.quant.group
    if falls_back(d) and not group:
        raise NotModelledError("GPTQ with one scale for each row is modelled only on Marlin")
    fine = gcd(group, d.shard, d.hidden)
    if group and fine < (FINEST_GROUP if falls_back(d) else group):
        raise SizeRefusedError(
            f"a layer of {d.hidden} by {d.shard} on a rank is no whole number of groups of {group}"
        )


def choose(d: Deployment) -> Backend:
    asked, fallback = Request(d.serve.moe_backend), falls_back(d)
    own_choice = asked is Request.AUTO
    if not own_choice and (asked not in _REQUESTS or d.release < 27):
        raise NotModelledError(f"--moe-backend {asked} is not modelled for integers on this vLLM")
    _require_groups(d)
    aiter = d.aiter_moe and d.gpu.chip is Chip.GFX950 and d.release >= 35 and own_choice
    if aiter and (d.quant.format, d.quant.group, d.quant.zeros) == (Format.INT4, 32, False):
        raise NotModelledError("whether AITER takes these integers is not modelled")
    able = {
        Backend.MARLIN: _marlin_takes(d)
        and not fallback
        and d.has(d.model.activation, MARLIN.activations),
        Backend.TRITON: fallback
        or (d.quant.method is Method.COMPRESSED_TENSORS and d.quant.group > 0),
        Backend.HUMMING: not d.gpu.rocm
        and not d.serve.lora
        and _humming_takes(d)
        and d.has(d.model.activation, HUMMING.activations),
    }
    order = [_REQUESTS[asked]] if not own_choice else list(able)
    if own_choice and d.release >= 32 and d.gpu.chip is Chip.SM90:
        order.insert(0, order.pop())
    if chosen := next((name for name in order if able[name]), None):
        if chosen is not Backend.MARLIN and not d.quant.group:
            raise NoBackendError(f"vLLM picks {chosen}, but only Marlin takes a scale for each row")
        if chosen is not Backend.MARLIN and _only_marlin_has_zero_points(d):
            raise NoBackendError(
                f"vLLM picks {chosen}, but before 0.29 only Marlin takes asymmetric"
                " compressed-tensors experts"
            )
        return chosen
    subject = "no backend runs" if own_choice else f"--moe-backend {asked} cannot run"
    raise NoBackendError(
        f"{subject} these {d.quant.format} experts at {d.hidden} by {d.shard} on {d.gpu.name}"
    )
