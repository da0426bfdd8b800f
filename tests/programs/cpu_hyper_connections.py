"""Plain torch for the TileLang kernels that mix DeepSeek-V4's residual streams.

They keep the device and the dtype of their inputs, so they also serve a GPU without TileLang.
"""

import torch
from vllm.model_executor.kernels.mhc import tilelang
from vllm.model_executor.kernels.mhc.torch import mhc_post_torch, mhc_pre_delayed_torch

from moepad.matrix.standins.usage import replace_everywhere


def rms_norm(x, weight, eps):
    own = x.float()
    return (own * (own.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)


def collapse(streams, shares):
    return (shares[..., None] * streams).sum(1).to(streams.dtype)


def pre_delayed(streams, *mixing, pre_mix=None, x=None, norm_weight, norm_eps):
    """V4.1 collapses the streams by the shares that the sub-layer before has worked out."""
    post, mix, inputs, shares = mhc_pre_delayed_torch(streams, *mixing, pre_mix=pre_mix, x=x)
    return post, mix, rms_norm(inputs, norm_weight, norm_eps), shares


def post_and_pre_delayed(x, streams, post, mix, *mixing, capture_aux, **given):
    streams = mhc_post_torch(x, streams, post, mix)
    return streams, *pre_delayed(streams, *mixing, **given), streams.mean(1)


def pre(streams, *mixing, norm_weight, norm_eps, **_):
    post, mix, _, shares = mhc_pre_delayed_torch(streams, *mixing)
    return post, mix, rms_norm(collapse(streams, shares), norm_weight, norm_eps)


def pre_of_embeddings(x, matrix, *mixing, **given):
    streams = x[:, None].repeat(1, matrix.shape[1] // x.shape[1], 1)
    return streams, *pre(streams, matrix, *mixing, **given)


def post_and_pre(x, streams, post, mix, *mixing, **given):
    streams = mhc_post_torch(x, streams, post, mix)
    return streams, *pre(streams, *mixing, **given)


def head(streams, matrix, scale, base, rms_eps, eps):
    logits = rms_norm(streams.flatten(1).float(), 1, rms_eps) @ matrix.T
    return collapse(streams, torch.sigmoid(logits * scale + base) + eps)


def install():
    ours = {
        "mhc_pre_tilelang": pre,
        "mhc_pre_broadcast_tilelang": pre_of_embeddings,
        "mhc_pre_delayed_tilelang": pre_delayed,
        "mhc_post_tilelang": mhc_post_torch,
        "mhc_fused_post_pre_tilelang": post_and_pre,
        "mhc_fused_post_pre_tilelang_reuse_residual": post_and_pre,
        "mhc_fused_post_pre_delayed_tilelang": post_and_pre_delayed,
        "hc_head_fused_kernel_tilelang": head,
    }
    for name in ours.keys() & vars(tilelang).keys():
        replace_everywhere(getattr(tilelang, name), ours[name])
