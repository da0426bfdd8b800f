"""An MLP on vLLM's own CUTLASS FP8 kernel, up to its first call. Only the GPU is pretended."""

from unittest import mock

import torch

from moepad.harness.encodings import CHECKPOINTS
from moepad.harness.turns import Turns
from moepad.matrix.worker.observe import started


def converted_width(rank, folder, job, size, mended=False):
    from vllm.model_executor.kernels import linear as kernels
    from vllm.model_executor.kernels.linear.scaled_mm import cutlass
    from vllm.model_executor.layers import linear
    from vllm.platforms import current_platform

    kernel = cutlass.CutlassFP8ScaledMMLinearKernel
    kernel.is_supported = classmethod(lambda *_: (True, None))
    kernels.choose_scaled_mm_linear_kernel = lambda *_, **__: kernel
    type(current_platform).supports_fp8 = lambda *_: True
    if mended:
        cutlass.set_weight_attrs = mock.MagicMock()
    for group in CHECKPOINTS["ct-fp8-channel"].quantization_config["config_groups"].values():
        group["targets"].append("Linear")
    with started(job, rank, folder) as (config, device), Turns(config, device, 2).rank(0):
        given = {"bias": False, "quant_config": config.quant_config}
        up = linear.MergedColumnParallelLinear(64, [size] * 2, prefix="mlp.gate_up_proj", **given)
        down = linear.RowParallelLinear(size, 64, prefix="mlp.down_proj", **given)
        torch.nn.ModuleList([torch.nn.ModuleList([up, down])])  # a layer takes its MLP in
        for each in (up, down):
            each.quant_method.process_weights_after_loading(each)
        return down.input_size_per_partition
