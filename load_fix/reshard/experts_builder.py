"""Has vLLM construct one layer's routed experts again, at other sizes."""

from typing import Any

from moepad.load_fix.reshard import halves
from moepad.load_fix.reshard.rebuild import restorer
from moepad.load_fix.reshard.widen import REFUSALS
from moepad.shared.fix import Function
from moepad.shared.layers import logical_intermediate
from moepad.shared.plan import Sizes
from moepad.shared.protocols import MoEConfig, RoutedExperts
from moepad.shared.state import remember, state_of

ANY_FORMATS_WIDTH = 256
"""A rank's width that every format and kernel takes."""


class ExpertsBuilder:
    """Builds one layer as often as needed, each time from the state in which it came."""

    def __init__(
        self, layer: RoutedExperts, config: MoEConfig, construct: Function, quant_config: Any
    ) -> None:
        self.layer, self.config = layer, config
        self._construct, self._quant_config = construct, quant_config
        self._restore = restorer(layer, config)
        self.tried = False
        """Whether the layer is no longer as stock vLLM built it."""

    def construct_first(self) -> None:
        """Exactly what stock vLLM does."""
        self._construct(self._quant_config)

    def build(self, sizes: Sizes | None = None, finer: int = 1) -> None:
        """Without `sizes`, as stock vLLM does. `finer` divides each group into that many."""
        self._restore()
        if sizes:
            config, (hidden, width) = self.config, sizes
            logical = logical_intermediate(config)
            remember(config, state_of(config)._replace(checkpoint_size=logical))
            # To vLLM it is a wider checkpoint, in which no column is padding that may be skipped.
            config.intermediate_size, config.hidden_dim = width * config.tp_size, hidden
            config.intermediate_size_per_partition = width
            config.intermediate_size_per_partition_unpadded = width
        self._construct(halves.with_finer_groups(self._quant_config, finer))

    def builds(self, sizes: Sizes, finer: int = 1) -> bool:
        """Whether vLLM takes these sizes. The layer is left with them, and without memory."""
        import torch

        self.tried = True
        try:
            with torch.device("meta"):
                self.build(sizes, finer)
        except REFUSALS:
            return False
        return True

    def convert(self, hidden: int) -> None:
        """Has vLLM convert an empty layer for its kernel, as it would once that had loaded."""
        import torch

        self.tried = True
        self.build(Sizes(hidden, ANY_FORMATS_WIDTH))
        with torch.device("cpu"):
            self.layer.quant_method.process_weights_after_loading(self.layer)
