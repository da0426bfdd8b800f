"""Run inside ranks by the tests of a vLLM that the fixes do not recognise."""

from moepad.matrix.worker.layer import CaseLayer
from moepad.matrix.worker.observe import started
from moepad.rocm_fix.declared import declared_pad
from moepad.shared import fix_log


def load_everything(rank, folder, job):
    """The converted weights' digest and the fixes' state, once any adapter is set too."""
    from moepad.matrix.worker.read_back import read_back

    with started(job, rank, folder) as (config, device):
        layer = CaseLayer(job.case.experts, config, device)
        layer.load()
        layer.process()
        read_back(job.case, layer)
        return layer.weights_digest(), fix_log.engine.fixes


def pad_of_a_nameless_layer(rank, folder, job):
    """Only the zero-fill check reads `layer_name`, so only that check fails."""
    with started(job, rank, folder) as (config, device):
        layer = CaseLayer(job.case.experts, config, device)
        layer.load()
        del layer.experts.layer_name
        layer.process()
        return declared_pad(layer.experts.quant_method.moe_kernel.fused_experts)


def register_on_changed_vllm(rank, folder, job, change):
    """Changes vLLM as a later release might, then builds a layer that the fix would mend."""
    from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernelModularImpl
    from vllm.model_executor.model_loader.reload import meta

    from moepad.cuda_fix import finalize_width
    from moepad.shared.fix import Patch

    if change == "signature":
        stock = FusedMoEKernelModularImpl._prepare
        FusedMoEKernelModularImpl._prepare = lambda self, x, *args: stock(self, x, *args)
    elif change == "moved module":
        gone = Patch(f"{meta.__package__}.no_such_module", "function")
        finalize_width.FIX = finalize_width.FIX._replace(
            patches=(*finalize_width.FIX.patches, gone)
        )
    with started(job, rank, folder) as (config, device):
        layer = CaseLayer(job.case.experts, config, device)
        layer.process()
        return fix_log.engine.snapshot()["fixes"][0], "apply" in vars(
            layer.experts.quant_method.moe_kernel.impl
        )
