"""Run inside a rank by test_whole_mlps.py. It plays every rank of the layout in turn."""

import sys
from importlib import import_module, util

import torch
from torch.nn.functional import silu
from vllm.forward_context import set_forward_context

from moepad.harness.oracle import weights
from moepad.harness.turns import Turns
from moepad.matrix.worker.observe import started
from moepad.shared.patching import module_exists

_IN_0_30, _LATER = (f"vllm.models.glm5next.{folder}.model" for folder in ("nvidia", "common"))


def _model_file():
    """A later release's file is loaded under the name that it has in 0.30, and patched so."""
    if module_exists(_IN_0_30):
        return import_module(_IN_0_30)
    from moepad.load_fix.reshard.whole_mlps import PATCHES
    from moepad.shared import fix_log
    from moepad.shared.patching import Hooks

    later = import_module(_LATER)
    module = util.module_from_spec(util.spec_from_file_location(_IN_0_30, later.__file__))
    module.__package__, sys.modules[_IN_0_30] = later.__package__, module
    module.__spec__.loader.exec_module(module)
    if fix_log.engine.fixes["pad-dense"].hook == "installed":
        Hooks([each for each in PATCHES if each.module == _IN_0_30], print).start()
    return module


def as_in_vllm_0_30(rank, folder, job):
    """The worst error of an MLP that is not told of sequence parallelism, as a share of a token."""
    gate, up, down = (weights.normal(64, 64, seed=seed).float() / 8 for seed in range(3))
    tokens = [weights.normal(3, 64, seed=10 + place).float() for place in range(4)]
    with started(job, rank, folder) as (config, device):
        config.parallel_config.all2all_backend = "allgather_reducescatter"
        mlp_class, turns = _model_file().Glm5NextMLP, Turns(config, device, 2, 2)

        def build(_):
            mlp = mlp_class(64, 64, "silu")
            for shard, tensor in enumerate((gate, up)):
                mlp.gate_up_proj.weight_loader(mlp.gate_up_proj.weight, tensor, shard)
            mlp.down_proj.weight_loader(mlp.down_proj.weight, down)
            return mlp

        def call(place):
            across = torch.full((2,), 6, dtype=torch.int32)
            with set_forward_context(None, config, num_tokens=6, num_tokens_across_dp=across):
                return mlps[place](tokens[place])

        mlps = turns.each(build)
        got = torch.stack(turns.together(call))
    states = torch.stack(tokens)
    expected = (silu(states @ gate.T) * (states @ up.T)) @ down.T
    return float(((got - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
