"""A shared expert or a dense MLP: vLLM's two linear layers, around a plain activation."""

from functools import partial
from typing import Any

import torch
from torch.nn import Module

from moepad.harness.oracle import reference, spotlight, weights
from moepad.harness.oracle.activations import ReferenceActivation
from moepad.harness.oracle.tensors import stored
from moepad.harness.turns import Turns
from moepad.prove.routed import Rank
from moepad.prove.survey import Block, shared_linears
from moepad.prove.writable import require_all, writable
from moepad.shared.formats import read_encoding
from moepad.shared.kernels import linear_kernels
from moepad.shared.layers import method_of
from moepad.shared.state import state_of


def _load(linear: Any, matrix: weights.Projection, *shard_id: int) -> None:
    for name, tensor in stored(matrix).items():
        parameter = getattr(linear, name, None)
        if parameter is not None and hasattr(parameter, "weight_loader"):
            if parameter.ndim == 1 and tensor.ndim == 2:
                tensor = tensor.flatten()
            if parameter.dtype == torch.uint8 and tensor.is_floating_point():
                tensor = tensor.to(torch.float8_e8m0fnu).view(torch.uint8)
            parameter.weight_loader(parameter, tensor, *shard_id)


class MlpSubject:
    choices, logits_dtype, splits_tokens = 1, torch.float32, False

    def __init__(
        self, block: Block, built: list[Module], turns: Turns, config: Any, device: torch.device
    ) -> None:
        self._turns = turns
        self._linears = [pair for module in built if (pair := shared_linears(module, block.dense))]
        self.ranks = [Rank(config, device, partial(self._call, *pair)) for pair in self._linears]
        up, down = self._linears[0]
        gated = up.output_size == 2 * down.input_size
        self.hidden, self.activation = (
            up.input_size,
            ReferenceActivation("silu" if gated else "relu2_no_mul"),
        )
        self.method = method_of(up)
        tensors = dict(up.named_parameters())
        shape = (up.output_size_per_partition, self.hidden)
        self.encoding = writable(self.method, lambda: read_encoding(tensors, self.method, *shape))
        widened = state_of(down).share
        size = widened.logical if widened else down.input_size
        seeded = weights.seeded_expert(self.encoding, self.hidden, size, -1)
        self._expert = weights.with_lowest_code(seeded).to(device)
        require_all(tensors, set(stored(self._expert.up)), self.method)

    def _call(self, up: Any, down: Any, states: torch.Tensor, logits: torch.Tensor) -> Any:
        both = up(states)[0].float()
        gate, inner = both.chunk(2, -1) if self.activation.gated else (both, both)
        return down(self.activation(gate, inner).to(states))[0]

    def load(self) -> None:
        def load(place: int) -> None:
            up, down = self._linears[place]
            for linear in (up, down):
                linear.return_bias, linear.reduce_results, linear.bias = True, True, None
            if self.activation.gated:
                _load(up, self._expert.gate, 0)
                _load(up, self._expert.up, 1)
            else:
                _load(up, self._expert.up)
            _load(down, self._expert.down)

        self._turns.each(load)

    def modules(self) -> list[Module]:
        return [torch.nn.ModuleList(pair) for pair in self._linears]

    def kernel(self) -> str:
        """The method, then the kernels that it has chosen on any rank."""
        methods = (method_of(linear) for pair in self._linears for linear in pair)
        kernels = dict.fromkeys(name for method in methods for name in linear_kernels(method))
        return ", ".join((type(self.method).__name__, *kernels))

    def activation_dtype(self) -> object:
        """A linear method does not tell, so the worst that the weights' format allows is taken."""
        return {"fp4": "fp4", "float": None}.get(self.encoding.values, "fp8")

    def spotlights(self) -> tuple[torch.Tensor, torch.Tensor]:
        states = spotlight.on_intermediate(self._expert, self.activation.gated)
        return states, torch.zeros(len(states), dtype=torch.int64)

    def predict(self, states: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        return reference.through(states.float(), self._expert, self.activation)
