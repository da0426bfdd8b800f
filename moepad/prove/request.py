"""What is to be measured: the operator's model with fewer experts, and their flags."""

import copy
import math
import os
from dataclasses import dataclass, field
from pathlib import Path

from moepad.preflight.inputs.command import Command
from moepad.preflight.inputs.fields import first_key, number
from moepad.preflight.inputs.files import Json
from moepad.preflight.inputs.flags import as_object
from moepad.preflight.inputs.model import EXPERTS, TOP_K, text_config
from moepad.preflight.inputs.serve import Serve
from moepad.preflight.text import plain
from moepad.shared.architectures import SOFTPLUS_ROUTER_COUNTS

_FEWEST, _MOST = 8, 2**14
ENGINE_FLAGS = (
    *("dtype", "quantization", "quantization-config", "trust-remote-code", "model-impl"),
    *("moe-backend", "linear-backend", "kernel-config", "attention-backend", "attention-config"),
    *("kv-cache-dtype", "block-size", "gdn-prefill-backend", "mamba-backend"),
    *("mamba-cache-dtype", "mamba-ssm-cache-dtype", "engram-config", "enable-lora"),
)
"""Those that choose a kernel or a format, and so go to the engines of the whole model."""


@dataclass(frozen=True)
class ProofRequest:
    config: Json
    serve: Serve
    folder: Path | None = None
    """The model's own folder, for its config's code and its tensors' names."""
    trust_remote_code: bool = False
    speculative: Json = field(default_factory=dict)
    routed: bool = True
    """False measures only the shared experts and dense MLPs."""
    on_trial: bool = False
    """Whether to pad an architecture that is on no list."""

    @property
    def has_experts(self) -> bool:
        return first_key(text_config(self.config), *EXPERTS, *TOP_K) is not None


def _fewer(experts: int, least: int, groups: int, ranks: int, only_usual: bool) -> int:
    """The count leaves the same rest over the EP `ranks`, or uneven shares would go unseen."""
    alike = [
        count
        for count in range(least, min(experts, _MOST))
        if count % ranks == experts % ranks and count % math.lcm(groups, 4) == 0
    ]
    # Routers have kernels of their own for powers of two, and some have no others.
    usual = [count for count in alike if count in SOFTPLUS_ROUTER_COUNTS]
    near = [count for count in usual if count <= 4 * alike[0]]
    return next(iter(usual if only_usual else near or alike), experts)


def with_fewer_experts(config: Json, serve: Serve) -> Json:
    """The config with as few experts as the routing and the layout allow."""
    config = copy.deepcopy(config)
    text = text_config(config)
    keys = [key for key in EXPERTS if isinstance(text.get(key), int) and text[key] > _FEWEST]
    if keys:
        groups = number(text, "n_group", "num_expert_group", default=1, least=0) or 1
        chosen = number(text, "topk_group", default=groups, least=0) or groups
        top_k = number(text, *TOP_K, default=_FEWEST)
        layout, softplus = serve.layout, text.get("scoring_func") == "sqrtsoftplus"
        least = max(_FEWEST, 2 * groups, -(-top_k * groups // chosen), layout.tp, layout.ep)
        text.update({key: _fewer(text[key], least, groups, layout.ep, softplus) for key in keys})
    return config


def make_request(command: Command) -> ProofRequest:
    folder, others = Path(os.path.expanduser(command.source())), command.line.others
    return ProofRequest(
        with_fewer_experts(command.config(), command.serve),
        command.serve,
        folder.resolve() if os.path.isdir(folder) else None,
        others.get("trust-remote-code") is True,
        as_object("speculative-config", command.line.flags.get("speculative-config")),
    )


def left_out(command: Command, whole_on: int = 0) -> list[str]:
    """What the flags ask for that was not shown. `whole_on` is the number of GPUs that the whole
    model ran on, if it ran."""
    serve, notes = command.serve, []
    if serve.layout.ranks > 1 and not whole_on:
        notes.append("the ranks ran in turn on one GPU, so no NCCL or RCCL collective did")
    elif serve.layout.ranks > 1 and whole_on == 1:
        notes.append("the ranks shared one GPU, so their collectives went through sockets")
    if whole_on:
        notes.append("the whole model ran eagerly, on text alone and in one pipeline stage")
    elif serve.layout.tp > 1:
        notes.append("attention, Mamba and the vocabulary are not measured")
    if serve.layout.dp > 1 and serve.all2all_backend != "allgather_reducescatter" and whole_on < 2:
        notes.append(
            f"tokens travelled by all-gather; with the all2all backend "
            f"'{plain(serve.all2all_backend)}', vLLM may choose another kernel and padding"
        )
    if serve.lora:
        notes.append("the kernel is the one for --enable-lora, but no adapter was loaded")
    if serve.eplb:
        notes.append("EPLB was off")
    applied = ENGINE_FLAGS if whole_on else ("trust-remote-code",)
    if ignored := [flag for flag in command.line.ignored if flag[2:] not in applied]:
        notes.append(f"not applied: {' '.join(ignored)}")
    return notes
