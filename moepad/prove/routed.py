"""A block's routed experts on every rank: loaded with seeded weights, called, and predicted."""

import inspect
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module

from moepad.harness import modes
from moepad.harness.experts import kernel_name, load_tensor
from moepad.harness.oracle import activations, checkpoint, reference, spotlight, weights
from moepad.harness.oracle.tensors import stored
from moepad.harness.turns import Turns
from moepad.prove.survey import Block
from moepad.prove.writable import require_all, writable
from moepad.shared import fix_log
from moepad.shared.errors import UndeterminedError
from moepad.shared.formats import MXFP4
from moepad.shared.layers import encoding_of, is_gpt_oss, logical_experts, matrix_tensors
from moepad.shared.plan import ALIGN_SHARDS
from moepad.shared.settings import Align, Settings


@dataclass
class Rank:
    """What `modes` needs to call one rank."""

    config: Any
    device: torch.device
    runner: Any


def _plain_runner(block: Module, config: Any) -> Any:
    """vLLM's runner around the block's own router and experts, without its gate or other parts."""
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

    own = next(module for module in block.modules() if isinstance(module, MoERunner))
    moe = own.moe_config
    for name, parameter in block.named_parameters():
        if parameter.ndim == 1 and "bias" in name:
            parameter.zero_()
        elif parameter.shape[1:] == (moe.experts_per_token,) and not parameter.is_floating_point():
            # A table from token to experts. Token n gets expert n and those after it.
            tokens, places = (torch.arange(size).to(parameter) for size in parameter.shape)
            parameter.copy_((tokens[:, None] + places) % logical_experts(moe))
    vars(moe).update(skip_final_all_reduce=False, _defer_moe_finalize=False)
    config.compilation_config.static_forward_context.clear()
    config.compilation_config.static_all_moe_layers.clear()
    return MoERunner(own.layer_name, moe, own.router, own.routed_experts)


def _activation(moe: Any) -> activations.ReferenceActivation:
    if is_gpt_oss(moe):
        return activations.GPT_OSS
    limit, alpha, beta, *situ = (
        getattr(moe, name, None)
        for name in (
            "swiglu_limit",
            "swiglu_alpha",
            "swiglu_beta",
            "activation_situ_beta",
            "activation_situ_linear_beta",
        )
    )
    return activations.ReferenceActivation(
        moe.activation.value, limit or math.inf, alpha or 1.0, beta or 0.0, (situ[0], situ[1])
    )


class RoutedSubject:
    def __init__(
        self, block: Block, built: list[Module], turns: Turns, config: Any, device: torch.device
    ) -> None:
        self._block, self._built, self._turns = block, built, turns
        self._runners = turns.each(lambda place: _plain_runner(built[place], config))
        self.ranks = [Rank(config, device, self._call_of(runner)) for runner in self._runners]
        first = self._first = self._runners[0].routed_experts
        moe = self._moe = first.moe_config
        self.hidden, self.activation = block.hidden, _activation(moe)
        self.choices, self.logits_dtype = logical_experts(moe), moe.router_logits_dtype
        self.splits_tokens = moe.is_sequence_parallel
        self.method = first.quant_method
        self.encoding = writable(self.method, lambda: encoding_of(first))
        count = self.choices + getattr(first.expert_map_manager, "num_fused_shared_experts", 0)
        shape = (block.hidden, block.intermediate)
        seeded = (
            weights.seeded_expert(self.encoding, *shape, index, bias=moe.has_bias)
            for index in range(count)
        )
        self._experts = [weights.with_lowest_code(each).to(device) for each in seeded]
        require_all(matrix_tensors(first, "w13"), set(stored(self._experts[0].up)), self.method)

    @staticmethod
    def _call_of(runner: Any) -> Any:
        return lambda states, logits: runner(states, logits, input_ids=logits.argmax(-1).int())

    def _load_gpt_oss(self) -> None:
        """Its loader is the model's, so each rank's block is put into the model in turn."""
        model = self._block.model
        if (
            model is None
            or self.encoding != MXFP4
            or self._first.quant_config.get_name() == "quark"
        ):
            raise UndeterminedError("prove can write gpt-oss only as it was published, in MXFP4")
        tensors = checkpoint.gpt_oss_tensors(self._experts)

        def load(place: int) -> None:
            model.set_submodule("model.layers.0.mlp", self._built[place])
            model.load_weights(tensors.items())  # type: ignore[operator]

        self._turns.each(load)

    def load(self) -> None:
        if is_gpt_oss(self._moe):
            self._load_gpt_oss()
            return
        for index, expert in enumerate(self._experts):
            self._load_expert(index, [*checkpoint.expert_tensors(expert, self.activation.gated)])

    def _load_expert(self, index: int, tensors: list[tuple[str, str, torch.Tensor]]) -> None:
        def load(place: int) -> None:
            for name, shard_id, tensor in tensors:
                load_tensor(self._runners[place].routed_experts, name, shard_id, index, tensor)

        self._turns.each(load)

    def modules(self) -> list[Module]:
        """What vLLM is to convert to the kernel's layout, on each rank."""
        return self._runners

    def use_decode_kernel(self) -> int:
        """If a server might, batches of up to the returned number of tokens now do."""
        if Settings.from_env().align is not Align.FAST or not fix_log.is_patched(ALIGN_SHARDS):
            return 0
        from moepad.load_fix.decode import choice

        return min(choice.force(runner.routed_experts) for runner in self._runners)

    def kernel(self) -> str:
        return kernel_name(self._first)

    def activation_dtype(self) -> object:
        return getattr(self.method.moe_quant_config, "quant_dtype", None)

    def spotlights(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Tokens that single out every run of columns, and the expert that each is meant for."""
        parts = [
            spotlight.on_intermediate(
                expert, self.activation.gated, slice(index, None, self.choices)
            )
            for index, expert in enumerate(self._experts[: self.choices])
        ]
        targets = [torch.full((len(part),), index) for index, part in enumerate(parts)]
        return torch.cat(parts), torch.cat(targets)

    def _route(
        self, states: torch.Tensor, logits: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        select = self._runners[0].router.select_experts
        given = {
            "hidden_states": states,
            "router_logits": logits,
            "input_ids": logits.argmax(-1).int(),
        }
        wanted = inspect.signature(select).parameters

        def route(place: int) -> Any:
            with modes.step(self.ranks[0], (len(states),) * self._moe.dp_size):
                return place or select(**{key: given[key] for key in given if key in wanted})

        shares, ids = self._turns.each(route)[0]
        return shares.float(), ids

    def predict(self, states: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """The reference's output, in float32 and with no padding or sharding. Only the routing is
        vLLM's."""
        shares, ids = self._route(states, logits)
        x, early = states.float(), self._first.apply_router_weight_on_input
        output = torch.zeros_like(x)
        for index, expert in enumerate(self._experts):
            share = (shares * (ids == index)).sum(-1, keepdim=True)
            tokens = share.flatten().nonzero().flatten()
            before, after = (share[tokens], 1.0) if early else (1.0, share[tokens])
            output[tokens] += after * reference.through(before * x[tokens], expert, self.activation)
        return output
