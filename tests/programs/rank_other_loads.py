"""Run inside ranks by the tests of the ways in which weights reach a layer."""

import contextlib
import json

import torch

from moepad.harness import compat
from moepad.matrix.worker.layer import CaseLayer
from moepad.matrix.worker.observe import started
from moepad.shared import fix_log
from moepad.shared.layers import live_columns
from moepad.shared.patching import rebind
from moepad.shared.state import state_of


def _mended():
    return sum(
        len(fix_log.engine.fixes[name].layers) for name in ("split-quant-group", "align-shards")
    )


def _two_layers(job, config, device):
    """The second is the one whose shares have moved round."""
    from vllm.platforms import current_platform

    type(current_platform).supports_fp8 = lambda *_: True
    first = CaseLayer(job.case.experts, config, device)
    context = config.compilation_config.static_forward_context
    context["earlier"] = context.pop(next(iter(context)))
    return first, CaseLayer(job.case.experts, config, device)


def save_shards(rank, folder, job, path):
    from vllm.model_executor.model_loader import ShardedStateLoader

    with started(job, rank, folder) as (config, device):
        layer = _two_layers(job, config, device)[1]
        layer.load()
        ShardedStateLoader.save_model(layer.runner, str(path))
        layer.process()
        return layer.weights_digest()


def load_shards(rank, folder, job, path, mended=1):
    from vllm.model_executor.model_loader import get_model_loader

    with started(job, rank, folder) as (config, device):
        config.load_config.load_format, config.model_config.model = "sharded_state", str(path)
        layer = _two_layers(job, config, device)[1]
        get_model_loader(config.load_config).load_weights(layer.runner, config.model_config)
        assert _mended() == 0
        layer.process()
        assert _mended() == mended
        return layer.weights_digest()


def from_the_daemon(rank, folder, job):
    """The steps of vLLM's IPC loader once it has built the model. The daemon needs a GPU."""
    with started(job, rank, folder) as (config, device):
        config.load_config.load_format = "ipc_cache"
        layer = CaseLayer(job.case.experts, config, device)
        assert _mended() == 0
        layer.process()


def dummy_then_real(rank, folder, job):
    from vllm.model_executor.model_loader import get_model_loader

    with started(job, rank, folder) as (config, device):
        config.load_config.load_format = "dummy"
        layer = CaseLayer(job.case.experts, config, device)
        get_model_loader(config.load_config).load_weights(layer.runner, config.model_config)
        with contextlib.suppress(AssertionError):  # stock's own, at a size that it cannot convert
            layer.process()
        seen = [(_mended(), *fix_log.engine.zero_fill.values())]
        layer.reload()
        return [*seen, (_mended(), *fix_log.engine.zero_fill.values())]


def encoder_only(rank, folder, job, load):
    from vllm.config import MultiModalConfig

    with started(job, rank, folder) as (config, device):
        config.model_config.multimodal_config = MultiModalConfig(mm_encoder_only=True)
        layer = CaseLayer(job.case.experts, config, device)
        if load:
            layer.load()


def widened(rank, folder, job, floor):
    """Built as Kimi-K3 builds it through 0.34, then loaded and reloaded."""
    spec, factory = job.case.experts, compat.layer_factory()
    wider = {"intermediate_size": floor * job.case.tp}
    compat.layer_factory = lambda: lambda **kwargs: factory(**kwargs | wider)
    with started(job, rank, folder) as (config, device):
        text = config.model_config.hf_text_config
        text.model_type, text.moe_intermediate_size = "kimi_linear", spec.intermediate
        text.min_moe_intermediate_per_partition = floor
        layer = CaseLayer(spec, config, device)
        moe = layer.experts.moe_config
        moe.intermediate_size_per_partition_unpadded = spec.intermediate // job.case.tp
        layer.load()
        filled = 2 * int(layer.experts.w2_weight.flatten(0, 1).any(0).sum())
        layer.process()
        layer.reload()
        return filled, live_columns(moe), state_of(moe).resharded_by


def sizes_that_make_no_sense(rank, folder, job):
    with started(job, rank, folder) as (config, device):
        layer = CaseLayer(job.case.experts, config, device)
        layer.experts.moe_config.intermediate_size_per_partition_unpadded = 4096
        layer.load()
        layer.process()
        layer.reload()
        return fix_log.engine.fixes["reload-padding"].effects


def subclass_with_its_own_apply(rank, folder, job):
    from vllm.model_executor.layers.fused_moe.experts.rocm_aiter_moe import AiterExperts

    with started(job, rank, folder) as (config, device):
        layer = CaseLayer(job.case.experts, config, device)
        method = layer.experts.quant_method

        class PerRoute(method.experts_cls):
            def apply(self, output, hidden_states, w1, w2, topk_weights, topk_ids, **rest):
                if output.shape != (*topk_ids.shape, hidden_states.shape[-1]):
                    raise ValueError("one output for each route")

        assert issubclass(PerRoute, AiterExperts)
        method.experts_cls = PerRoute
        layer.load()
        with torch.no_grad():
            layer.process()
        entry = fix_log.engine.fixes["aiter-intermediate-pad"]
        return entry.hook, len(entry.layers), layer.experts.moe_config.intermediate_pad


def stored_shards(rank, folder, job, path):
    """Whether shards that an earlier release saved hold what a cold load gives today."""
    from vllm.model_executor.model_loader import get_model_loader

    with started(job, rank, folder) as (config, device):
        cold = _two_layers(job, config, device)[1]
        cold.load()
        config.compilation_config.static_forward_context.clear()
        config.load_config.load_format, config.model_config.model = "sharded_state", str(path)
        layer = _two_layers(job, config, device)[1]
        get_model_loader(config.load_config).load_weights(layer.runner, config.model_config)
        same = layer.weights_digest() == cold.weights_digest()
        layer.process()
        return same, _mended()


def built_for(rank, folder, job, load_format, transfer):
    with started(job, rank, folder) as (config, device):
        from vllm.config import WeightTransferConfig

        config.load_config.load_format = load_format
        if transfer:
            config.weight_transfer_config = WeightTransferConfig()
            vars(config.weight_transfer_config)["backend"] = transfer
        return state_of(CaseLayer(job.case.experts, config, device).experts.moe_config).resharded_by


def processed_again(rank, folder, job):
    """As after weights that were written straight into the parameters."""
    with started(job, rank, folder) as (config, device):
        layer = CaseLayer(job.case.experts, config, device)
        layer.load()
        layer.process()
        layer.experts.quant_method.process_weights_after_loading(layer.experts)


def mxfp6_columns(rank, folder, job):
    """Loads one expert whose every byte and scale holds the number of its group. Gives those in a
    row of `w2` and of its scales, and in a column of `w13`'s gate."""
    from moepad.harness.experts import load_tensor
    from moepad.harness.oracle import checkpoint

    spec, write = job.case.experts, checkpoint.model_config
    checkpoint.model_config = lambda *args: json.loads(
        json.dumps(write(*args)).replace("mxfp4", "mxfp6").replace('bits": 4', 'bits": 6')
    )
    with started(job, rank, folder) as (config, device):
        from vllm.model_executor.layers.fused_moe.experts import fused_humming_moe
        from vllm.model_executor.layers.quantization.utils import humming

        # Humming's library needs a GPU, and only the choice of its kernel asks for it.
        choose = humming.select_humming_moe_experts
        rebind(choose.__name__, choose, lambda **_: fused_humming_moe.HummingIndexedExperts)
        layer = CaseLayer(spec, config, device).experts
        groups = torch.arange(1, spec.intermediate // 32 + 1, dtype=torch.uint8)
        rows = groups.repeat_interleave(32)[:, None].repeat(1, spec.hidden * 3 // 4)
        load_tensor(layer, "w13_weight_packed", "w1", 0, rows)
        for name, each in (("w2_weight_packed", 24), ("w2_weight_scale", 1)):
            load_tensor(layer, name, "w2", 0, groups.repeat_interleave(each).repeat(spec.hidden, 1))
        width = layer.moe_config.intermediate_size_per_partition
        found = (
            layer.w2_weight_packed[0, 0].view(-1, 24),
            layer.w2_weight_scale[0, 0].view(-1, 1),
            layer.w13_weight_packed[0, :width, 0].view(-1, 32),
        )
        return [[group.unique().item() for group in each] for each in found]
