"""The decode kernel on vLLM's own layers: on a GPU, or else in Triton's interpreter."""

from dataclasses import replace

import pytest

from moepad.harness.lanes import find_lane
from moepad.harness.process.groups import Group
from moepad.harness.spec import Experts
from moepad.load_fix.decode.ways import Kernels, ProgramTile
from moepad.matrix import runner
from moepad.matrix.cases import BY_ID
from moepad.matrix.job import Job
from moepad.shared.settings import ALIGN

pytestmark = pytest.mark.gpu
# By expert, one token has a group for each pair, and 19 give one expert more pairs than a tile.
BATCHES = ((3, Kernels.BY_PAIR), (1, Kernels.BY_EXPERT), (19, Kernels.BY_EXPERT))


def layout(quant, size, tp=1, hidden=256, count=7, backend="triton", **more):
    experts = Experts(quant, hidden, size, count, 3, clamped=more.pop("clamped", False))
    return replace(BY_ID["align-ct-int4-384-tp2"], experts=experts, tp=tp, backend=backend, **more)


def is_right(errors, case):
    """Only the kernels that go by expert put their inputs in FP8."""
    in_fp8 = "fp8" in case.experts.quant
    return all(
        x < (0.08 if in_fp8 and way.kernels is Kernels.BY_EXPERT else 0.02)
        for way, x in errors.items()
    )


@pytest.fixture(scope="module")
def run(request, make_host):
    lane = find_lane(request.config.getoption("--lane"))
    interpreted = {} if lane.real else {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}

    def run(function, case, *args, **env):
        job = Job(case, lane, in_turn=True)
        env = runner.job_group(job, {ALIGN: "fast", **env}).env
        [result] = host.run(Group(f"rank_decode:{function}", (job, *args), 1, env))
        assert not result.error, result.log
        return result.value

    with make_host(lane, **interpreted) as host:
        run.is_real = lane.real
        yield run


@pytest.mark.parametrize(
    ("case", "padding"),
    [
        (layout("fp8-block", 192 * 2, 2), [0, 0]),
        (layout("fp8-block", 256, 3), [0, 0, 128]),
        (layout("ct-fp8-block", 128, 3, ep=True), [0, 0, 0]),
        (layout("bf16", 58, 3, hidden=200), None),
        (layout("fp8", 48), [0]),
        (layout("ct-fp8-channel", 96, 2), [0, 0]),
    ],
    ids=["cut blocks", "an empty rank", "uneven EP", "odd sizes", "per tensor", "per channel"],
)
def test_it_matches_float32(run, case, padding):
    """Memory is poisoned, and so are the padding and a padding token."""
    errors, found = run("errors", case, BATCHES, run.is_real)
    print(case.experts, f"worst {max(errors.values()):.4f}")
    assert len(errors) >= len(BATCHES) and is_right(errors, case), errors
    assert found == padding or (padding is None and all(found))


@pytest.mark.parametrize(
    "case",
    [
        layout("gptq-int4", 384, 2, 128, backend="marlin"),
        layout("awq-int4", 256, 1, 256, backend="marlin"),
        layout("awq-int4", 128, 2, 128, backend="marlin", ep=True),
        layout("ct-int4-g32", 320, 2, 128, backend="marlin"),
    ],
    ids=["cut groups", "zero points", "one group under EP", "padded"],
)
def test_int4_in_marlins_order_matches_float32(run, case):
    errors, _ = run("errors", case, [(3, Kernels.MARLIN)], run.is_real)
    print(case.experts, f"worst {max(errors.values()):.4f}")
    assert is_right(errors, case), errors


def test_every_tile_is_right_even_in_blocks_of_32(run):
    case = layout("fp8-block", 384, 4, count=3)
    errors, _ = run(
        "errors", case, ((1, Kernels.BY_PAIR), (2, Kernels.BY_EXPERT)), True, **{ALIGN: "needed"}
    )
    assert len(errors) > 2 and is_right(errors, case), errors


def test_a_tile_is_widened_for_experts_as_wide_as_mixtrals():
    tile = ProgramTile(4, 256, 1)
    assert tile.for_unrolling(8 * 768) == tile
    assert tile.for_unrolling(2 * 14336) == ProgramTile(4, 2048, 8)


def test_on_flashinfers_order_of_rows(run):
    if run.is_real:
        pytest.importorskip("flashinfer")
    case = layout("bf16", 128, 3, ep=True, backend="flashinfer_cutlass")
    errors, _ = run("errors", case, BATCHES[1:], False)
    assert is_right(errors, case), errors


@pytest.mark.parametrize("quant", ["fp8-block", "fp8", "bf16"])
def test_it_agrees_with_flashinfers_kernel(run, quant):
    if not run.is_real:
        pytest.skip("needs real kernels")
    pytest.importorskip("flashinfer")
    case = layout(quant, 256, 2, hidden=512, count=8, ep=True, backend="flashinfer_cutlass")
    errors, _ = run("errors", case, BATCHES, False)
    (taken, _, log), _ = run("start_ups", case)
    assert is_right(errors, case) and taken == [1, 3], (errors, log)


@pytest.mark.parametrize("quant", ["fp8-block", "bf16"])
def test_it_is_no_further_from_float32_than_vllms_kernel(run, quant):
    if not run.is_real:
        pytest.skip("needs real kernels")
    *ours, vllms = run("beside_vllms", layout(quant, 256, hidden=2048), 64)
    print(f"{quant}: by pair {ours[0]:.4f}, by expert {ours[1]:.4f}, vLLM's {vllms:.4f}")
    assert max(ours) < 1.02 * vllms


def test_it_follows_a_reload(run):
    scrambled, reloaded = run("after_a_reload", layout("fp8-block", 128))
    assert scrambled > 0.8 and reloaded < 0.08


SMALL = layout("bf16", 16, hidden=64, count=4)


def test_a_proof_leaves_it_out_on_a_gpu_that_cannot_run_it(run):
    assert run("forced_where_nothing_compiles", SMALL) == (0, False)


@pytest.mark.parametrize("align", ["fast", "needed"])
def test_a_worker_tries_it_only_under_fast(run, align):
    assert run("wraps_the_warm_up", SMALL, **{ALIGN: align}) == (align == "fast")


def test_it_acts_only_where_it_has_won_and_a_second_start_times_nothing(run):
    (taken, timed, log), second = run("start_ups", SMALL)
    assert (taken, timed) == ([1, 3], True) and second[:2] == ([1, 3], False)
    assert "took effect" in log and "2: 2 against 8, 4: 4 against 8, 8: 8 against 8" in log


@pytest.mark.parametrize("cached", ["", "[[1, 2]]", '{"a": 1}'])
def test_a_damaged_cache_is_timed_again(run, cached):
    assert run("start_ups", SMALL, "", cached)[1][:2] == ([1, 3], True)


@pytest.mark.parametrize(
    ("case", "fault", "env", "words"),
    [
        (SMALL, "swapped halves", {}, "from vLLM's kernel"),
        (SMALL, "zeros", {}, "nothing can be compared"),
        (SMALL, "", {"VLLM_BATCH_INVARIANT": "1"}, "does not cover batch invariance"),
        (layout("bf16", 64, clamped=True), "", {}, "does not cover the activation"),
        (layout("bf16", 64, lora=True), "", {}, "does not cover LoRA"),
        (layout("bf16", 64, dp=2, batches=((1, 1),)), "", {}, "tokens that travel"),
    ],
    ids=["wrong", "dummy weights", "batch invariance", "activation", "LoRA", "DP"],
)
def test_otherwise_vllms_kernel_stays_and_the_log_says_why(run, case, fault, env, words):
    for taken, _, log in run("start_ups", case, fault, **env):
        assert not taken and words in log and "took effect" not in log
