"""Advice on speed for a layer whose groups TP cuts, only where the benchmark showed a win."""

from collections.abc import Iterator
from dataclasses import replace

from moepad.preflight.errors import NoBackendError, NotModelledError
from moepad.preflight.findings.finding import Finding, find
from moepad.preflight.findings.limits import VLLM
from moepad.preflight.findings.shares import share_findings
from moepad.preflight.findings.wins import Win, measured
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
_LINK = f"{VLLM}/blob/main/vllm/model_executor/layers/fused_moe/fused_moe.py"


def _basis() -> str:
    return f"measured on an {measured()[0]}, on layers like this one; see docs/speed.md"


def _wins(d: Deployment, layer: StockLayer, state: str, change: str) -> list[Win]:
    encoding = to_plan(d).encoding
    cut = d.layout.shards > 1 and d.model.intermediate % (d.layout.shards * encoding.unit)
    if d.gpu.rocm or d.serve.lora or encoding.unit != 128 or not cut:
        return []
    now = (_FORMATS.get(d.quant.format), layer.backend.name.value, state, change)
    return [win for win in measured()[1] if win[:4] == now]


def _is_retiled(d: Deployment, layer: StockLayer, settings: Settings) -> bool:
    serve = d.serve
    own_tiles = serve.env.get("VLLM_TUNED_CONFIG_FOLDER") or serve.switch("VLLM_BATCH_INVARIANT")
    able = d.gpu.chip is Chip.SM90 and not own_tiles and not serve.lora
    return able and bool(plan.tuned_block(to_plan(d), layer.built, settings))


def _ep_flags(d: Deployment, kernel: str) -> str:
    """Those that give the experts that kernel, with no error. Off Hopper, naming a backend could
    pass over one that is faster still."""
    named = [_BY_NAME[kernel]] if kernel in _BY_NAME and d.gpu.chip is Chip.SM90 else []
    for backend in (d.serve.moe_backend, *named):
        layout = d.layout._replace(expert_parallel=True)
        serve = d.serve._replace(layout=layout, moe_backend=backend)
        try:
            layer = build_layer(replace(d, serve=serve))
        except (NoBackendError, NotModelledError):
            continue
        sound = not any(
            finding.severity == "error" for finding in (*find(layer), *share_findings(layer))
        )
        if sound and layer.backend.name.value == kernel:
            other = f" --moe-backend {backend}" if backend != d.serve.moe_backend else ""
            return f"--enable-expert-parallel{other}"
    return ""


def _fast_note(changes: list[str], won: list[Win], chosen: bool) -> Finding:
    detail = f"with {ALIGN}=fast, {'; '.join(changes)}"
    detail += "".join(f". That was {win.words}" for win in won)
    basis = _basis() if won else "its speed has not been measured here"
    words = f"the plugin does so, since {ALIGN}=fast" if chosen else f"set {ALIGN}=fast"
    return Finding("slow-fallback", "note", detail, basis, _LINK, chosen, words)


def _ep_notes(d: Deployment, layer: StockLayer, state: str) -> Iterator[Finding]:
    """Advises EP where that was faster, but not with DP, where EP also changes how the tokens
    travel."""
    fits = d.layout.shards == d.layout.tp <= d.model.experts
    wins = _wins(d, layer, state, "ep") if fits else []
    ways = [f"`{flags}` was {w.words}" for w in wins if (flags := _ep_flags(d, w.new_kernel))]
    if ways:
        words = "the plugin leaves the layout as it is"
        yield Finding("faster-with-ep", "note", "; ".join(ways), _basis(), _LINK, False, words)


def speed_notes(
    d: Deployment, plain: StockLayer, moved: tuple[StockLayer, str] | None, settings: Settings
) -> Iterator[Finding]:
    """`plain` is the layer without `fast`. `moved` is the one in its place, if any, in words."""
    fast, changes = (moved[0], [moved[1]]) if moved else (plain, [])
    chosen, state = settings.align is Align.FAST, "slow" if plain.built.slow else "plain"
    if retiled := _is_retiled(d, fast, settings._replace(align=Align.FAST)):
        changes.append("Triton gets tiles for these shards")
    as_measured = retiled or (moved and d.quant.format is Format.INT4)
    wins = _wins(d, plain, state, "columns" if moved else "tiles") if as_measured else []
    won = [win for win in wins if win.new_kernel == fast.backend.name.value]
    if won or (chosen and changes):
        yield _fast_note(changes, won, chosen)
    yield from _ep_notes(d, fast, "fast") if chosen and changes else _ep_notes(d, plain, state)
