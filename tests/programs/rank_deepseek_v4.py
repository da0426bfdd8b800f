"""What a rank holds of a small DeepSeek-V4 or V4.1 in FP8, and of its draft."""

import rank_drafts
import rank_engine
import small_deepseek_v4


def write(rank, scratch, name, folder, changes):
    small_deepseek_v4.write(name, folder, fp8=True, **changes)


def _first_attention(model):
    layer = next(each for each in model.modules() if hasattr(each, "attn_sink"))
    own = {name: getattr(layer, name).weight for name in ("wq_b", "wo_a", "wo_b")}
    own["attn_sink"] = layer.attn_sink[: layer.n_local_heads]
    return {name: tensor.detach().numpy() for name, tensor in own.items()}


def held(rank, scratch, name, folder, ranks, port):
    """What TP cuts in the first attention layer, dequantised: of the model, and of the draft."""
    draft = {"method": small_deepseek_v4.DRAFT_METHODS[name], "num_speculative_tokens": 2}
    settings = {"language_model_only": True, "speculative_config": draft}
    llm = rank_engine.start(rank, folder / "model", ranks, port, settings)
    [models] = llm.collective_rpc(lambda own: (own.get_model(), rank_drafts._draft_of(own)))
    return [_first_attention(each) for each in models]


def sinks_after_a_reload(rank, scratch, name, folder, port):
    """The first layer's: as loaded, and once they have been scrambled and loaded again."""
    llm = rank_engine.start(rank, folder / "model", 1, port, {})
    [model] = llm.apply_model(lambda model: model)
    loaded = _first_attention(model)["attn_sink"].copy()
    rank_engine._scramble(model)
    llm.collective_rpc("reload_weights")
    return loaded.tolist(), _first_attention(model)["attn_sink"].tolist()
