"""Qwen3.8-Flash-Next: what it has beyond Qwen3.5's settings, and its MTP layer."""

TEXT = {
    "head_dim": 256,
    "num_attention_heads": 12,  # as its 24 do, they divide by 3 where its 2 KV heads do not
    "hc_count": 4,
    "hc_lowrank": 64,
    "ple_layer_ids": [1],
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 100,
    "split_ngram_parts": 4,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 32,
    "indexer_compress_ratio": 4,
    "output_gate_type": "sigmoid",
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}


def mtp(text, tensors):
    import small_drafts as drafts
    import torch

    text["mtp_num_hidden_layers"], hidden = 1, text["hidden_size"]
    own = drafts._under("layers.0", drafts._layer(tensors, text["num_hidden_layers"] - 1))
    mixer = (name for name in tensors if "hyper_connection_mixer" in name)
    own |= {name[name.index("hyper_connection_mixer") :]: tensors[name] for name in mixer}
    own |= drafts._norms("pre_fc_norm_embedding", around=0)
    own["pre_fc_norm_hidden.weight"] = 0.2 * torch.randn(hidden * text["hc_count"])
    own["fc_embedding.weight"] = torch.eye(hidden)
    return drafts._under("mtp", own | {"fc_hidden.weight": 0.2 * drafts._noise(hidden, hidden)})
