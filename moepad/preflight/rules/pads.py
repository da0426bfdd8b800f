"""The pads that AITER's `fused_moe` is told of, by stock vLLM and with the plugin."""

from typing import NamedTuple

from moepad.preflight.inputs.families import DEEPSEEK_V41, MINIMAX_M3
from moepad.preflight.names import Activation, Backend, CallStyle
from moepad.preflight.rules.sizes import StockLayer
from moepad.shared.aiter_pad import (
    LayerKind,
    Scheme,
    Scope,
    choose_intermediate_pad,
    declared_hidden_pad,
    declared_intermediate_pad,
)
from moepad.shared.padding import Extent

SCHEMES = {
    Backend.AITER_MXFP4_BF16: Scheme.W4A16,
    Backend.AITER_MXFP4_MXFP8: Scheme.W4A16,
    Backend.AITER_MXFP4_MXFP4: Scheme.W4A4,
}
# The first release in which a model's own file declares no intermediate pad.
DECLARES_NONE = {MINIMAX_M3: 25, DEEPSEEK_V41: 33}


class StockPads(NamedTuple):
    kind: LayerKind
    hidden: int
    intermediate: int
    doubled: bool

    def fixed(self, intermediate: Extent, scope: Scope) -> int:
        """The intermediate pad that `aiter-intermediate-pad` declares in place of stock's."""
        return choose_intermediate_pad(
            self.kind, intermediate, self.intermediate, scope, doubled=self.doubled
        ).pad


def stock_pads(layer: StockLayer) -> StockPads | None:
    """None unless the layer runs on AITER's `fused_moe`."""
    if layer.backend.kind is not CallStyle.AITER:
        return None
    d, model = layer.d, layer.d.model
    scheme = SCHEMES.get(layer.backend.name, Scheme.OTHER)
    kind = LayerKind(scheme, model.family.bias, situ=model.activation is Activation.SITU)
    nominal = layer.allocated.intermediate - d.unpadded_shard
    dropped = d.release >= 34 and scheme is Scheme.W4A16 and not kind.bias and not kind.situ
    if dropped or d.release >= DECLARES_NONE.get(model.family, d.release + 1):
        nominal = 0
    single = (
        d.release >= 33 and scheme is Scheme.W4A4 and model.activation is Activation.SILU
    ) or (d.release >= 34 and scheme is Scheme.W4A16)
    doubled = d.layout.shards == 1 and not single
    return StockPads(
        kind,
        declared_hidden_pad(layer.hidden, situ=kind.situ),
        declared_intermediate_pad(nominal, doubled=doubled, situ=kind.situ),
        doubled,
    )
