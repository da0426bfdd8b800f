"""Advice on speed for a layer whose groups TP cuts, only where the benchmark showed a win."""

from collections.abc import Iterator
from dataclasses import replace

from moepad.preflight.errors import NoBackendError, NotModelledError
from moepad.preflight.findings.finding import Finding, find
from moepad.preflight.findings.limits import VLLM
from moepad.preflight.findings.measured import CARD, WINS
from moepad.preflight.findings.win import Win
from moepad.preflight.names import Chip, Format, Request
from moepad.preflight.rules.deployment import Deployment
from moepad.preflight.rules.sizes import StockLayer, build_layer, to_plan
from moepad.shared import plan
from moepad.shared.settings import ALIGN, Align, Settings

WHEN = {
    "slow-fallback": f"Note: `{ALIGN}=fast` was [measured](speed.md) to be faster on this kernel.",
    "faster-with-ep": "Note: EP was [measured](speed.md) to be faster on this kernel.",
}
_FORMATS = {Format.INT4: "int4", Format.FP8_BLOCK: "block FP8"}
_BY_NAME = {"TRITON": Request.TRITON, "DEEPGEMM": Request.DEEP_GEMM}
_MEASURED = f"measured on an {CARD}, on layers like this one; see docs/speed.md"
_LINK = f"{VLLM}/blob/main/vllm/model_executor/layers/fused_moe/fused_moe.py"


def _wins(d: Deployment, layer: StockLayer, state: str, change: str) -> list[Win]:
    encoding = to_plan(d).encoding
    cut = d.layout.shards > 1 and d.model.intermediate % (d.layout.shards * encoding.unit)
    if d.gpu.rocm or d.serve.lora or encoding.unit != 128 or not cut:
        return []
    now = (_FORMATS.get(d.quant.format), layer.backend.name.value, state, change)
    return [win for win in WINS if win[:4] == now]


def _is_retiled(d: Deployment, layer: StockLayer, settings: Settings) -> bool:
    own_tiles = d.serve.env.get("VLLM_TUNED_CONFIG_FOLDER") or d.serve.switch(
        "VLLM_BATCH_INVARIANT"
    )
    able = d.gpu.chip is Chip.SM90 and not own_tiles and not d.serve.lora
    return able and bool(plan.tuned_block(to_plan(d), layer.built, settings))


def _ep_flags(d: Deployment, kernel: str) -> str:
    """Those that give the experts that kernel, with no error. Off Hopper, naming a backend could
    pass over one that is faster still."""
    named = [_BY_NAME[kernel]] if kernel in _BY_NAME and d.gpu.chip is Chip.SM90 else []
    for backend in (d.serve.moe_backend, *named):
        layout = d.layout._replace(expert_parallel=True)
        serve = d.serve._replace(layout=layout, moe_backend=backend)
        try:
            layer = build_layer(replace(d, serve=serve, seen=None))
        except (NoBackendError, NotModelledError):
            continue
        sound = not any(finding.severity == "error" for finding in find(layer))
        if sound and layer.backend.name.value == kernel:
            other = f" --moe-backend {backend}" * (backend != d.serve.moe_backend)
            return f"--enable-expert-parallel{other}"
    return ""


def speed_notes(
    d: Deployment, plain: StockLayer, moved: tuple[StockLayer, str] | None, settings: Settings
) -> Iterator[Finding]:
    """`plain` is the layer without `fast`. `moved` is the one in its place, if any, in words."""
    fast, chosen = moved[0] if moved else plain, settings.align is Align.FAST
    retiled = _is_retiled(d, fast, settings._replace(align=Align.FAST))
    state = "slow" if plain.built.slow else "plain"
    if moved or retiled:
        done = [*(moved[1:] if moved else ()), *["Triton gets tiles for these shards"] * retiled]
        won = [
            win.words
            for win in _wins(d, plain, state, "columns" if moved else "tiles")
            if win.new_kernel == fast.backend.name.value
            if retiled or d.quant.format is Format.INT4  # as it was measured
        ]
        if won or chosen:
            detail = f"with {ALIGN}=fast, {'; '.join(done)}" + "".join(
                f". That was {w}" for w in won
            )
            words = f"the plugin does so, since {ALIGN}=fast" if chosen else f"set {ALIGN}=fast"
            basis = _MEASURED if won else "its speed has not been measured here"
            yield Finding("slow-fallback", "note", detail, basis, _LINK, chosen, words)
    if d.layout.shards == d.layout.tp <= d.model.experts:  # or the tokens would travel otherwise
        now = (fast, "fast") if chosen and (moved or retiled) else (plain, state)
        ways = [
            f"`{flags}` was {win.words}"
            for win in _wins(d, *now, "ep")
            if (flags := _ep_flags(d, win.new_kernel))
        ]
        if ways:
            words = "the plugin leaves the layout as it is"
            yield Finding("faster-with-ep", "note", "; ".join(ways), _MEASURED, _LINK, False, words)
