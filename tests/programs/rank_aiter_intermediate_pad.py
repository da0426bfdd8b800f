"""Run inside ranks by the tests of how the declared pad is measured."""

from concurrent.futures import ThreadPoolExecutor

from moepad.matrix.worker.layer import CaseLayer
from moepad.matrix.worker.observe import started
from moepad.rocm_fix.declared import declared_pad
from moepad.shared import fix_log


def call_during_a_measurement(rank, folder, job):
    """What another thread gets from AITER's op meanwhile, and whether the op is put back."""
    from vllm._aiter_ops import rocm_aiter_ops
    from vllm.model_executor.layers.fused_moe.experts.rocm_aiter_moe import AiterExperts

    with started(job, rank, folder) as (config, device):
        layer = CaseLayer(job.case.experts, config, device)
        layer.process()
        experts, answers = layer.experts.quant_method.moe_kernel.fused_experts, []
        op = rocm_aiter_ops.fused_moe = staticmethod(lambda intermediate_pad=0: "the op's answer")

        def apply(self, **_):
            with ThreadPoolExecutor() as pool:
                answers.append(pool.submit(rocm_aiter_ops.fused_moe).result())
            rocm_aiter_ops.fused_moe(intermediate_pad=64)

        AiterExperts.apply = apply
        assert declared_pad(experts) == 64
        return answers, vars(rocm_aiter_ops)["fused_moe"] is op


def load_without_module(rank, folder, job, name):
    from vllm.model_executor.layers.fused_moe.experts import rocm_aiter_moe

    def fail(*_, **__):
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)

    with started(job, rank, folder) as (config, device):
        rocm_aiter_moe.rocm_aiter_fused_experts = fail
        CaseLayer(job.case.experts, config, device).process()
        return fix_log.engine.fixes["aiter-intermediate-pad"].hook
