"""`check`'s rules, applied to a live engine's config and to the layers that it has built."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from moepad.guard.judgement import UNKNOWN, Judgement
from moepad.guard.live_config import other_flags, serve_flags
from moepad.load_fix.reshard.built import read_layer
from moepad.preflight.errors import NotModelledError
from moepad.preflight.findings.advice import alternatives
from moepad.preflight.findings.assess import Assessment, Verdict, assess
from moepad.preflight.findings.report import Report
from moepad.preflight.inputs import families
from moepad.preflight.inputs.gpus import Gpu, resolve_gpu
from moepad.preflight.inputs.model import read_model, text_config
from moepad.preflight.inputs.quant import BF16, Quant
from moepad.preflight.inputs.serve import read_serve
from moepad.preflight.names import Backend, Kind
from moepad.preflight.releases import is_patch_of, resolve_release
from moepad.preflight.rules.at_load import deployment
from moepad.preflight.rules.deployment import Choice, Deployment, Seen
from moepad.preflight.rules.sizes import to_plan
from moepad.shared import fix_log
from moepad.shared.errors import CommandError
from moepad.shared.formats import is_a
from moepad.shared.kernels import kernel_of
from moepad.shared.layers import backend_of
from moepad.shared.padded_heads import padded_heads
from moepad.shared.plan import ALIGN_SHARDS, REPLICATE_VISION, SPLIT_QUANT_GROUP, WHOLE_MODEL, Layer
from moepad.shared.registry import FIX_IDS
from moepad.shared.settings import DISABLE
from moepad.shared.state import state_of

_TAKES_PADS = (Backend.AITER, Backend.AITER_MXFP4_BF16, Backend.AITER_MXFP4_MXFP4)


def _gpu() -> Gpu:
    from vllm.platforms import current_platform

    capability = current_platform.get_device_capability()
    if capability is None:
        raise NotModelledError("this platform is not modelled")
    major, minor = capability
    if current_platform.is_rocm() or (major == 9 and minor):  # NVIDIA has no 9.4 or 9.5
        return resolve_gpu(
            {(9, 4): "gfx942", (9, 5): "gfx950"}.get((major, minor), f"gfx{major}{minor}")
        )
    return resolve_gpu(f"sm{major}{minor if major == 8 else 0}")


def _choice(layer: Any) -> Choice | None:
    """None for a method that has one kernel, and so names no backend."""
    method, name = layer.quant_method, backend_of(layer)
    if not (known := kernel_of(method, name)).known:
        raise NotModelledError(f"the sizes that the {known.name} kernel takes are unknown")
    if not name:
        return None
    if name not in Backend.__members__:
        raise NotModelledError(f"vLLM chose the backend {name}, which is not modelled")
    kernel = getattr(method, "experts_cls", None)
    if is_a(kernel, "AiterExperts") if kernel else Backend[name] in _TAKES_PADS:
        return Choice(Backend[name], Kind.AITER)
    monolithic = kernel is not None and kernel.is_monolithic()
    return Choice(Backend[name], Kind.MONOLITHIC if monolithic else Kind.MODULAR)


def _seen(layers: Sequence[Any]) -> Seen | None:
    found = Counter(
        (_choice(x), state_of(x.moe_config).resharded_by == ALIGN_SHARDS) for x in layers
    )
    choice, aligned = found.most_common(1)[0][0] if found else (None, False)
    return Seen(choice, aligned) if choice else None


def _idle_fixes(config: Any, model: Any, layers: Sequence[Any]) -> list[str]:
    """Those that are off, and those that by now would have resharded a layer and have not."""
    idle = [fix_id for fix_id in FIX_IDS if not fix_log.is_installed(fix_id)]
    if not layers:
        return idle
    holders = (*model.modules(), *(layer.moe_config for layer in layers))
    acted = {state_of(holder).resharded_by for holder in holders}
    on_meta = any(each.is_meta for each in layers[0].parameters())
    if on_meta and config.load_config.load_format == "ipc_cache":  # the daemon has sharded them
        acted.clear()
    return [*idle, *(fix_id for fix_id in (SPLIT_QUANT_GROUP, ALIGN_SHARDS) if fix_id not in acted)]


def _words(result: Assessment) -> str:
    report = Report("", result)
    errors = [finding for finding in result.findings if finding.severity == "error"]
    if result.verdict is not Verdict.BROKEN:
        ids = ", ".join(dict.fromkeys(error.id for error in errors))
        price = report.price
        return report.summary + f" ({ids})" * bool(errors) + f"; {price}" * bool(price)
    left = [f"{f.id} ({f.detail}: {f.symptom})" for f in errors if not f.handled]
    flags = [f"`{report.flags_for(other)}`" for other in alternatives(result)]
    cure = (
        f"These flags work: {' or '.join(flags)}" if flags else "No other layout is known to work"
    )
    return f"BROKEN, and no enabled fix mends {'; '.join(left)}. {cure}"


def _as_built(d: Deployment, model: Any, layers: Sequence[Any]) -> Deployment:
    """In the formats that the layers have. A draft has its target's config."""

    def format_of(layer: Layer) -> object:
        return layer.encoding, layer.quantised_to

    quants: list[Quant] = []
    for held, _ in Counter(format_of(read_layer(layer)) for layer in layers).most_common():
        for named in (d.model.quants, d.model.draft_quants or (), (BF16,)):
            if found := [q for q in named if format_of(to_plan(replace(d, quant=q))) == held]:
                break
        else:
            raise NotModelledError("the experts are in another format than the config names")
        quants += found
    experts = d.model._replace(quants=tuple(quants))
    acted = {state_of(module).resharded_by for module in model.modules()}
    if ALIGN_SHARDS not in acted:
        experts = experts._replace(shared_block=1)  # or vLLM would have refused the shared expert
    serve = d.serve if quants[0] in d.model.quants else d.serve._replace(quantization="")
    if fix_log.entries[REPLICATE_VISION].layers:
        acted.add(REPLICATE_VISION)
    around = frozenset(acted.intersection(WHOLE_MODEL))
    return replace(d, model=experts, quant=quants[0], serve=serve, acted=around)


def _checkpoints_config(model_config: Any) -> dict[str, Any]:
    """With the heads that the checkpoint has."""
    outer: dict[str, Any] = model_config.hf_config.to_dict()
    text = text_config(outer)
    text |= padded_heads(text).given
    return outer


def _deployment(config: Any, model_config: Any, model: Any, layers: Sequence[Any]) -> Deployment:
    import vllm

    release = resolve_release(vllm.__version__)[0]
    if not is_patch_of(release, vllm.__version__):
        raise NotModelledError(f"vLLM {vllm.__version__} is not a known release")
    experts = read_model(_checkpoints_config(model_config), with_draft=True)
    if experts is None or experts.family is families.UNKNOWN:
        raise NotModelledError(f"the model type '{model_config.hf_config.model_type}' is not known")
    env = {**os.environ, DISABLE: ",".join(_idle_fixes(config, model, layers))}
    for name in ("VLLM_PLUGINS", "VLLM_DP_SIZE"):  # what is at work has the last word
        env.pop(name, None)
    serve = read_serve(serve_flags(config), env)._replace(other_flags=other_flags(config))
    d = replace(deployment(experts, _gpu(), release, serve), seen=_seen(layers))
    return _as_built(d, model, layers) if layers else d


def judge(config: Any, model_config: Any, model: Any, layers: Sequence[Any]) -> Judgement:
    """`model` is None if vLLM could not build it."""
    try:
        result = assess(_deployment(config, model_config, model, layers))
        if result.verdict is Verdict.NOT_MODELLED:
            raise NotModelledError(result.not_modelled)
    except (NotModelledError, CommandError) as error:
        return Judgement(UNKNOWN, f"could not tell: {error}. `moepad prove` measures it")
    d, layer = result.d, result.aligned or result.layer
    backend = f" on {layer.backend.name}" if layer else ""
    words = f"{d.model.model_type}, {d.format_name}, {d.layout.name}{backend}: {_words(result)}"
    if model is None and result.verdict is not Verdict.BROKEN:
        return Judgement(UNKNOWN, "could not tell: vLLM did not build the model")
    left = (f.id for f in result.findings if f.severity == "error" and not f.handled)
    return Judgement(result.verdict.value, words, tuple(dict.fromkeys(left)))
