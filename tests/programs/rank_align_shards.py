"""Run inside ranks by the tests of align-shards."""

import gc
import runpy
import weakref
from functools import partial
from unittest import mock

import torch

from moepad.harness import compat
from moepad.harness.encodings import CHECKPOINTS
from moepad.harness.oracle import tensors, weights
from moepad.matrix.standins import marlin
from moepad.matrix.worker.layer import CaseLayer
from moepad.matrix.worker.observe import started
from moepad.shared import fix_log
from moepad.shared.formats import FP8_BLOCK
from moepad.shared.layers import live_columns
from moepad.shared.patching import rebind
from moepad.shared.state import state_of


def build(rank, folder, job, load_format="auto", settings=None):
    """The method, width and columns of a layer. `settings` change its quantization_config."""
    CHECKPOINTS[job.case.experts.quant].quantization_config.update(settings or {})
    with started(job, rank, folder) as (config, device):
        config.load_config.load_format = load_format
        experts = CaseLayer(job.case.experts, config, device).experts
        moe, method = experts.moe_config, type(experts.quant_method).__name__
        return method, moe.intermediate_size_per_partition, live_columns(moe)


def widths_of_two_layers(rank, folder, job):
    spec = job.case.experts
    with started(job, rank, folder) as (config, _):
        sizes = (spec.count, spec.top_k, spec.hidden, spec.intermediate)
        given = {"quant_config": config.quant_config, "params_dtype": torch.bfloat16}
        layers = [
            compat.layer_factory()(*sizes, prefix=f"layers.{n}.experts", **given) for n in (0, 1)
        ]
        return [layer.moe_config.intermediate_size_per_partition for layer in layers]


def effects_by_step(rank, folder, job, load, load_format="auto"):
    """How many layers count as mended once built, and once processed."""
    with started(job, rank, folder) as (config, device):
        config.load_config.load_format = load_format
        layer, entry = (
            CaseLayer(job.case.experts, config, device),
            fix_log.engine.fixes["align-shards"],
        )
        built = len(entry.layers)
        if load:
            layer.load()
        layer.process()
        return built, len(entry.layers)


def weights_alive_at_each_creation(rank, folder, job):
    """How many earlier attempts' weights still have memory when vLLM registers new ones."""
    earlier, alive, register = [], [], torch.nn.Module.register_parameter

    def watched(module, name, parameter):
        if name.startswith("w13_weight") and "scale" not in name and not parameter.is_meta:
            alive.append(sum(reference() is not None for reference in earlier))
            earlier.append(weakref.ref(parameter))
        register(module, name, parameter)

    with started(job, rank, folder) as (config, device):
        gc.disable()
        torch.nn.Module.register_parameter = watched
        CaseLayer(job.case.experts, config, device)
        return alive


def _drop_the_gate():
    factory = compat.layer_factory()
    names = {"ckpt_names": ("up_proj", "down_proj", None)}
    compat.layer_factory = lambda: partial(factory, activation="relu2_no_mul", **names)


def shapes_without_a_gate(rank, folder, job):
    _drop_the_gate()
    with started(job, rank, folder) as (config, device):
        experts = CaseLayer(job.case.experts, config, device).experts
        shapes = {name: tuple(each.shape) for name, each in experts.named_parameters()}
        return shapes, state_of(experts.moe_config).resharded_by


def without_a_gate(rank, folder, job, mended):
    """With vLLM's own preparation for Marlin; or with the stand-in, which takes such experts."""
    from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4

    _drop_the_gate()
    with started(job, rank, folder) as (config, device):
        if not mended:
            real = runpy.run_path(marlin_utils_fp4.__file__)["prepare_moe_fp4_layer_for_marlin"]
            rebind(real.__name__, marlin.keep_fp4_layer, real)
        layer = CaseLayer(job.case.experts, config, device)
        print("built")
        layer.process()
        return layer.experts.moe_config.intermediate_size_per_partition


def with_own_loader(rank, folder, job):
    from vllm.model_executor.layers.fused_moe import layer, routed_experts

    class SlicesItself(routed_experts.RoutedExperts):
        def weight_loader(self, *args, **kwargs):
            raise AssertionError("no weight may be read")

    layer.RoutedExperts = SlicesItself
    return build(rank, folder, job)


def as_inkling(rank, folder, job):
    """Inkling's own loader, on the `w2` of a layer whose config says that it is Inkling's."""
    from vllm.models.inkling.nvidia.moe import InklingMoE

    spec = job.case.experts
    with started(job, rank, folder) as (config, device):
        config.model_config.hf_config.model_type = "inkling_mm_model"
        block = InklingMoE.__new__(InklingMoE)
        torch.nn.Module.__init__(block)
        block.experts = CaseLayer(spec, config, device).runner
        stored = torch.zeros(spec.count, spec.hidden, spec.intermediate // 2, dtype=torch.uint8)
        return block.load_expert_weight("experts.w2_weight", stored)


def shared_expert(rank, folder, job, size, fused):
    """This rank's part of a block-FP8 shared expert's output, and the whole expert's."""
    from vllm.model_executor.layers import linear
    from vllm.model_executor.layers.quantization import fp8

    fp8.init_fp8_linear_kernel = mock.MagicMock()  # a GPU's; the weights are read back instead
    hidden, expert = (
        job.case.experts.hidden,
        weights.seeded_expert(FP8_BLOCK, job.case.experts.hidden, size),
    )
    with started(job, rank, folder) as (config, _):
        given = {"bias": False, "quant_config": config.quant_config}
        up = linear.MergedColumnParallelLinear(
            hidden, [size] * 2, prefix="mlp.shared_experts.gate_up_proj", **given
        )
        down = linear.RowParallelLinear(
            size, hidden, prefix="mlp.shared_experts.down_proj", **given
        )
        torch.nn.ModuleList([torch.nn.ModuleList([up, down])])  # a layer takes its MLP in
        for name in ("weight", "weight_scale_inv"):
            *halves, last = (tensors.stored(matrix)[name] for matrix in expert)
            parameter = getattr(up, name)
            if fused:
                parameter.weight_loader(
                    parameter, torch.cat([half.float() for half in halves]).to(last.dtype)
                )
            for number, half in enumerate([] if fused else halves):
                parameter.weight_loader(parameter, half, number)
            getattr(down, name).weight_loader(getattr(down, name), last)

    def dense(layer):
        scales = layer.weight_scale_inv.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return (layer.weight.float() * scales).detach()

    def through(gate, inner, last):
        x = weights.normal(3, hidden, seed=0).float()
        return ((x @ gate.T * (x @ inner.T)) @ last.T).numpy()

    return through(*dense(up).chunk(2), dense(down)), through(*(m.dense() for m in expert))


def scales_in_small_blocks(rank, folder, job, size):
    """This rank's gate and up scales of a DeepSeek-V4.1 shared expert: their blocks' numbers."""
    from vllm.model_executor.layers import linear
    from vllm.model_executor.layers.quantization import modelopt
    from vllm.models.deepseek_v41.quant_config import DeepseekV4FP8Config

    modelopt.select_linear_kernel = mock.MagicMock()  # a GPU's
    settings = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [32] * 2,
    }
    with started(job, rank, folder):
        given = {"bias": False, "quant_config": DeepseekV4FP8Config.from_config(settings)}
        up = linear.MergedColumnParallelLinear(64, [size] * 2, prefix="shared_experts.up", **given)
        down = linear.RowParallelLinear(size, 64, prefix="shared_experts.down_proj", **given)
        torch.nn.ModuleList([torch.nn.ModuleList([up, down])])
        numbers = torch.arange(1, size // 32 + 1, dtype=torch.uint8)[:, None].repeat(1, 2)
        for half in (0, 1):
            up.weight_scale.weight_loader(up.weight_scale, numbers + 10 * half, half)
    return up.weight_scale[::32, 0].tolist()
