"""What only MiniMax-M3 has: index heads, which matter once there are more blocks than a token
attends to, all-reduces that are put off past EAGLE3's hidden states, and its own vision tower."""

from contextlib import contextmanager, nullcontext

import numpy
import pytest

from moepad.matrix.serving.launch import free_port

DENSE = 256
"""In the small model, so many tokens attend to all that came before them."""


def run(engines, function, *args, ranks=1):
    return engines._run(function, *args, ranks=ranks, module="rank_minimax_m3")[0].value


@contextmanager
def skipped_if_it_fails():
    """For an engine on one rank, which the plugin leaves alone."""
    try:
        yield
    except RuntimeError as error:
        pytest.skip(f"this vLLM does not run it on one rank here: {str(error).splitlines()[0]}")


def long_text(engines, model, ranks, step=None, **settings):
    """The logprobs of its tokens, from the second. The last few are generated."""
    with skipped_if_it_fails() if ranks == 1 else nullcontext():
        answers, *_ = run(engines, "serve", model, ranks, free_port(), settings, step, ranks=ranks)
    return numpy.array(answers[0][1])


def are_alike(engines, one, other):
    """In BF16 a near tie may fall either way, between two blocks or between two tokens."""
    errors = abs(one - other)
    print(f"worst {errors.max():.1e}, mean {errors.mean():.1e}")
    return numpy.median(errors) < 0.03 if engines.real else errors.max() < 1e-4


@pytest.mark.parametrize(
    ("quant", "kv_heads", "step"),
    [("", 4, "reload"), ("mxfp8", 4, None), ("", 1, None)],
    ids=["reloaded", "mxfp8", "one-kv-head-on-two-ranks"],
)
def test_each_index_head_stays_with_its_kv_head(engines, quant, kv_heads, step):
    model = engines.checkpoint("minimax-m3", quant, num_key_value_heads=kv_heads) / "model"
    one, three = long_text(engines, model, 1), long_text(engines, model, 3, step)
    assert are_alike(engines, one[DENSE:], three[DENSE:])


def test_that_text_is_long_enough_to_show_a_wrong_index_head(engines, tmp_path):
    model, wrong = engines.checkpoint("minimax-m3") / "model", tmp_path / "model"
    run(engines, "exchange_index_heads", model, wrong)
    right, exchanged = long_text(engines, model, 1), long_text(engines, wrong, 1)
    assert are_alike(engines, right[:DENSE], exchanged[:DENSE])
    assert not are_alike(engines, right[DENSE:], exchanged[DENSE:])


@pytest.mark.parametrize("layers", [2, 3], ids=["before-the-final-norm", "before-a-layer"])
def test_eagle3_gets_the_whole_output_of_a_dense_and_of_a_moe_layer(
    triton_engines, layers, tmp_path
):
    draft = triton_engines.eagle(triton_engines.checkpoint("llama"), tmp_path / "draft", "eagle3")
    model = triton_engines.checkpoint("minimax-m3", num_hidden_layers=layers) / "model"
    speculative = {"method": "eagle3", "model": str(draft)}
    with skipped_if_it_fails():
        one = triton_engines.draft(model, 1, speculative, enforce_eager=True)
    three = triton_engines.draft(model, 3, speculative, enforce_eager=True)
    distance = three.distance_from(one, steps=1 if triton_engines.real else None)
    print(f"worst {distance:.1e}")
    assert distance < (0.3 if triton_engines.real else 1e-4)


def test_its_vision_tower_is_replicated(triton_engines, tmp_path):
    model = tmp_path / "model"
    run(triton_engines, "add_processor", triton_engines.checkpoint("minimax-m3") / "model", model)
    with skipped_if_it_fails():
        one, _ = run(triton_engines, "see", model, 1, free_port())
    three, acted = run(triton_engines, "see", model, 3, free_port(), ranks=3)
    assert "replicate-vision" in acted and are_alike(triton_engines, one, three)
    assert abs(one[0] - one[1]).max() > 0.01, "the images must matter"
