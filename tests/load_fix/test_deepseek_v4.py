"""DeepSeek-V4's heads move in the groups of their output projection, and their sinks with them."""

import numpy as np
import pytest

from moepad.harness.engine import free_port
from moepad.shared.architectures import PADDED, read_heads
from moepad.shared.head_plan import plan_heads
from moepad.shared.settings import DISABLE

SIZES = {"num_key_value_heads": 1, "head_dim": 512, "o_lora_rank": 1024}
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


def plans(groups, ranks):
    config = SIZES | FP8 | {"o_groups": groups, "num_attention_heads": 8 * groups}
    return plan_heads(read_heads(PADDED["DeepseekV4ForCausalLM"], config, config), ranks)


@pytest.mark.parametrize(
    ("groups", "ranks", "heads"), [(8, 3, 32), (8, 6, 16), (8, 16, 8), (16, 3, 64), (16, 6, 32)]
)
def test_a_rank_gets_whole_groups_and_a_count_that_the_kernels_take(groups, ranks, heads):
    """At TP16 the 64 heads divide, but vLLM would give each rank no group."""
    [plan] = plans(groups, ranks)
    assert (plan.slot_heads, plan.padded) == (8, (ranks * heads // 8, ranks * heads))
    assert [group for rank in range(ranks) for group in plan.held(rank)] == [*range(groups)]


@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
def test_groups_that_divide_are_left_alone(ranks):
    assert not plans(8, ranks)


@pytest.mark.parametrize("name", ["deepseek-v4", "deepseek-v4.1"])
def test_the_published_fp8_reaches_each_rank_by_group(triton_engines, name, tmp_path):
    """Eight groups, as in the Flash models: the ranks hold three, three and two, in four places."""
    if triton_engines.real:
        pytest.skip("it reads the weights as the stand-in for the FP8 kernels leaves them")

    def run(function, *args, ranks=1):
        results = triton_engines._run(function, name, *args, ranks=ranks, module="rank_deepseek_v4")
        return [each.value for each in results]

    run("write", tmp_path, {"o_groups": 8, "num_attention_heads": 16})
    try:
        [whole] = run("held", tmp_path, 1, free_port())
    except RuntimeError as error:
        pytest.skip(f"this vLLM does not run it on one rank here: {str(error).splitlines()[0]}")
    shards = run("held", tmp_path, 3, free_port(), ranks=3)
    for models, groups in zip(shards, ([0, 1, 2], [3, 4, 5], [6, 7]), strict=True):
        for own, full in zip(models, whole, strict=True):
            for key in full:
                dim = int(key == "wo_b")
                parts = np.split(full[key], 8, dim)
                zeros = [np.zeros_like(parts[0])] * (4 - len(groups))
                expected = np.concatenate([parts[group] for group in groups] + zeros, dim)
                assert np.array_equal(own[key], expected), key


@pytest.mark.fault("gpt-oss-bf16-reload")
@pytest.mark.parametrize("disabled", ["", "gpt-oss-reload"], ids=["on", "off"])
def test_a_reload_restores_the_sinks(triton_engines, disabled):
    arguments = ("deepseek-v4", triton_engines.checkpoint("deepseek-v4"), free_port())
    [result] = triton_engines._run(
        "sinks_after_a_reload", *arguments, env={DISABLE: disabled}, module="rank_deepseek_v4"
    )
    loaded, reloaded = result.value
    assert (reloaded == loaded) == (not disabled)
