"""Run inside a rank by test_aiter_all_reduce.py."""

from unittest import mock

import torch

from moepad.harness.turns import Turns
from moepad.matrix.standins import aiter_collectives
from moepad.matrix.worker import blocks
from moepad.matrix.worker.observe import started


def asked_by_minimax(rank, folder, job):
    from vllm.model_executor.layers.minimax_rms_norm import rms_norm_tp

    fused = aiter_collectives.CustomAllreduce.custom_fused_qknorm_ar = mock.Mock()
    fused.return_value = (None, None, None)
    rms_norm_tp._minimax_qk_norm_tp_fallback = mock.Mock()
    with started(job, rank, folder) as (config, device), Turns(config, device, 3).rank(0):
        blocks._would_fuse(config)
        qkv, weight = torch.ones(1, 768).bfloat16(), torch.ones(256)
        rms_norm_tp._minimax_qk_norm_fusion(qkv, weight, weight, 256, 256, 0, 3, 1e-6, None)
    assert fused.called != rms_norm_tp._minimax_qk_norm_tp_fallback.called
    return fused.called
