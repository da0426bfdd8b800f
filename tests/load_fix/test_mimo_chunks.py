"""MiMo-V2's q, k and v in FP8 blocks. Its four chunks are for TP4, so stock vLLM at that size is
the reference: at any other, it quantises a fused checkpoint anew, and misreads one that is not."""

import pytest
from safetensors.torch import load_file, save_file

MTP = {"method": "mtp"}


def in_chunks(engines, source, target, fused):
    return engines._derive("small_mimo:in_fp8_chunks", source, target, fused)


@pytest.mark.parametrize(("name", "fused"), [("mimo-v2", False), ("mimo-v2.5", True)])
def test_tp3_matches_stock_tp4(engines, name, fused, tmp_path):
    """With two chunks on a rank, vLLM may quantise them anew, which moves the logprobs a little."""
    folder = engines.checkpoint(name)
    model = in_chunks(engines, folder / "model", tmp_path / "model", fused)
    four, three = (engines.serve(folder, ranks, model) for ranks in (4, 3))
    assert "pad-heads" in three.effects and "pad-heads" not in four.effects
    assert three.distance_from(four) < (0.08 if engines.real else 0.02)


def test_tp6_matches_stock_tp4_exactly_and_so_does_its_draft(triton_engines, tmp_path):
    engines = triton_engines
    plain = engines.with_mtp(engines.checkpoint("mimo-v2.5"), tmp_path / "plain")
    model = in_chunks(engines, plain, tmp_path / "model", True)
    four, six = (engines.draft(model, ranks, MTP, enforce_eager=True) for ranks in (4, 6))
    assert "pad-heads" in six.acted and "pad-heads" not in four.acted
    assert (
        six.distance_from(four, steps=1) < 0.3 if engines.real else six.distance_from(four) < 1e-3
    )


def test_blocks_that_span_the_chunks_are_refused_by_name(engines, tmp_path):
    folder = engines.checkpoint("mimo-v2")
    model = in_chunks(engines, folder / "model", tmp_path / "model", False)
    tensors = load_file(model / "model.safetensors")
    name = "model.layers.0.self_attn.k_proj.weight_scale_inv"
    save_file(tensors | {name: tensors[name][:6].clone()}, model / "model.safetensors")
    with pytest.raises(RuntimeError, match="k_proj has 6 rows of scales for 768 rows"):
        engines.serve(folder, 3, model)
