"""int4 experts with FP8 activations, which have one kernel and which the plugin does not pad."""

from collections.abc import Iterator

from moepad.preflight.errors import NotModelledError
from moepad.preflight.findings.finding import Finding
from moepad.preflight.findings.limits import VLLM
from moepad.preflight.names import Activation, All2All, Chip, Request
from moepad.preflight.rules.deployment import Deployment
from moepad.shared.signs import AT_BUILD

W4A8_ALIGNMENT = "w4a8-alignment"
_MULTIPLE = 256
WHEN = {W4A8_ALIGNMENT: f"Error: int4 with FP8 activations, at sizes off CUTLASS's {_MULTIPLE}."}
SIGNS = {
    W4A8_ALIGNMENT: (
        f"add --enable-expert-parallel, or use a TP that leaves a multiple of {_MULTIPLE} columns",
        AT_BUILD[W4A8_ALIGNMENT],
    )
}


def w4a8_findings(d: Deployment) -> Iterator[Finding]:
    """Raises NotModelledError."""
    usual = d.serve.moe_backend in (Request.AUTO, Request.CUTLASS) and not d.serve.lora
    usual = usual and d.all2all in (All2All.NONE, All2All.AG_RS) and not d.half
    if not usual or d.gpu.chip is not Chip.SM90 or d.model.activation is not Activation.SILU:
        raise NotModelledError(
            "int4 experts with FP8 activations are modelled only on Hopper's CUTLASS kernel, with "
            "SiLU in BF16, and without LoRA or an all2all backend"
        )
    hidden, size, shards = d.model.hidden, d.model.intermediate, d.layout.shards
    if hidden % _MULTIPLE:
        detail = f"the routed experts' hidden size, {hidden}, is no multiple of {_MULTIPLE}"
    elif size % (shards * _MULTIPLE):
        detail = f"a rank's {size / shards:g} columns of an expert are no multiple of {_MULTIPLE}"
    else:
        return
    symptom = f"vLLM refuses to start: `... must be divisible by {_MULTIPLE}`"
    yield Finding(W4A8_ALIGNMENT, "error", detail, symptom, f"{VLLM}/issues/33783")
