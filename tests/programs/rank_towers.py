"""A model's vision tower on seeded pixels, one process for each rank.

An engine that takes images needs the checkpoint's processor. So this one starts without its tower,
and its worker then has vLLM load the model again, whole.
"""

import rank_engine
import torch

_IMAGES = 2


def _llama4(model, pixels):
    chunks, counts = pixels(_IMAGES, 3, 56, 56), torch.ones(_IMAGES, dtype=torch.long)
    ratios = torch.ones(_IMAGES, 2, dtype=torch.long)
    return model.embed_multimodal(
        pixel_values=chunks, patches_per_image=counts, aspect_ratios=ratios
    )


def _step(model, pixels):
    features = model._get_vision_model_output(pixels(_IMAGES, 3, 56, 56))
    return model._process_image_features(features)


def _in_patches(model, pixels):
    """Each image has 4 x 4 of them."""
    size, grid = (
        model.visual.patch_embed.proj.weight[0].numel(),
        torch.tensor([[1, 4, 4]] * _IMAGES),
    )
    return model.embed_multimodal(pixel_values=pixels(16 * _IMAGES, size), image_grid_thw=grid)


def _embed(worker):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers import rotary_embedding
    from vllm.model_executor.model_loader import get_model

    config = worker.vllm_config
    rotary_embedding._ROPE_DICT.clear()  # the absent tower's have no data
    config.compilation_config.static_forward_context = {}
    config.model_config.multimodal_config.language_model_only = False
    generator = torch.Generator().manual_seed(0)

    def pixels(*shape):
        return torch.randn(shape, generator=generator).to(worker.device, config.model_config.dtype)

    by_type = {"llama4": _llama4, "step3p7": _step}
    embed = by_type.get(config.model_config.hf_config.model_type, _in_patches)
    with set_current_vllm_config(config), torch.inference_mode():
        images = embed(get_model(vllm_config=config), pixels)
    return torch.stack(list(images)).float().cpu().numpy()


def embed(rank, scratch, folder, ranks, port):
    """What the tower makes of two images, and the fixes that acted."""
    from moepad.shared import fix_log

    [images] = rank_engine.start(rank, folder, ranks, port, {}).collective_rpc(_embed)
    return images, [name for name, entry in fix_log.engine.fixes.items() if entry.layers]
