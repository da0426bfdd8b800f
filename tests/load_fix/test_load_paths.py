"""Whatever way the weights come, a resharded layer ends as after a cold load, and that is right.

A path that the installed vLLM lacks is left out. `make sweep` runs this on the oldest and newest.
"""

import random
from dataclasses import replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest

from moepad.harness.process.host import STOCK
from moepad.harness.spec import Experts
from moepad.matrix.cases import BY_ID
from moepad.shared.settings import ALIGN

pytestmark = pytest.mark.fault("align-ct-int4-384-tp2")
PATHS = ("dummy_then_real", "layerwise", "direct", "planned", "sparse", "sleep_and_wake")
PATHS += ("sharded_state",)
# With a kernel that the cpu lane can convert each format for.
BACKENDS = {
    "bf16": "triton",
    "fp8": "triton",
    "fp8-block": "triton",
    "ct-fp8-block": "triton",
    "ct-fp8-channel": "triton",
    "mxfp4": "marlin",
    "ct-mxfp4": "marlin",
    "nvfp4": "flashinfer_trtllm",
    "gptq-int4": "marlin",
    "awq-int4": "marlin",
    "ct-int4": "marlin",
    "ct-int4-asym": "marlin",
    "ct-int4-g32": "marlin",
}


def layout(quant, hidden, size, tp, backend=None):
    experts = Experts(quant, hidden, size, count=3, top_k=1)
    case = replace(BY_ID["align-512-tp3"], experts=experts, tp=tp)
    return pytest.param(
        replace(case, backend=backend or BACKENDS[quant]), id=f"{quant}-{hidden}x{size}-tp{tp}"
    )


def drawn(quant, rng):
    """A size that the ranks do not divide, or whose shards cut a group."""
    unit = Experts(quant, 0, 0).encoding.unit
    while True:
        size, tp = max(unit, 32) * rng.randint(2, 7), rng.randint(2, 5)
        refined = quant in ("fp8-block", "gptq-int4", "awq-int4") and size % tp == 0  # by vLLM
        if size % (tp * unit) and not refined:
            hidden = rng.choice((256, 288)) if unit == 32 or "block" in quant else 256
            return layout(quant, hidden, size, tp)


LAYOUTS = [
    layout("bf16", 256, 512, 3),
    layout("ct-mxfp4", 256, 736, 2),
    layout("mxfp4", 448, 352, 2),
    *(drawn(quant, random.Random(f"{quant} {draw}")) for quant in BACKENDS for draw in (0, 1)),
]


def holds(found):
    assert found["fixes"] in ({"align-shards"}, {"split-quant-group"})
    assert found["distance"] < 1e-3
    assert found["wrong"] == {}
    assert not found["held"]


@pytest.mark.parametrize("case", LAYOUTS)
def test_every_path_ends_with_the_right_weights(in_turn, case):
    holds(in_turn("rank_load_paths:every_path", case, PATHS))


@pytest.mark.parametrize(
    "case",
    [
        layout("gptq-int4", 256, 384, 2, "auto"),
        layout("awq-int4", 256, 128, 2, "auto"),
        layout("awq-int4", 384, 640, 4, "auto"),
    ],
)
def test_every_path_with_groups_that_lie_on_two_ranks(in_turn, case):
    found = in_turn("rank_load_paths:every_path", case, PATHS, env={ALIGN: "fast"})
    holds(found)
    assert found["finer"] == {2}


def has(path, words=""):
    file = Path(find_spec("vllm").origin).parent / "model_executor" / path
    return file.exists() and words in file.read_text()


@pytest.mark.skipif(
    not has("layers/quantization/quark/quark_moe.py", "QuarkW4A16Int4"), reason="no Quark int4"
)
@pytest.mark.parametrize("case", [layout("quark-int4", 256, 1408, 8, "triton")])
def test_a_method_that_cuts_its_zero_points_itself(in_turn, case):
    holds(in_turn("rank_load_paths:every_path", case, PATHS))


@pytest.mark.parametrize("case", [layout("bf16", 384, 512, 3)])
@pytest.mark.parametrize("model", ["Granite", "Llama-4", "Gemma-4", "Qwen3-VL"])
def test_the_models_whose_checkpoints_fuse_their_experts(in_turn, model, case):
    holds(in_turn("rank_fused_loaders:every_path", case, model, PATHS))


@pytest.mark.skipif(not has("model_loader/reload/plan.py"), reason="no planned reloads")
@pytest.mark.parametrize("case", [layout("ct-mxfp4", 256, 736, 2)])
def test_planned_reloads_after_marlins_own_preparation(in_turn, case):
    holds(in_turn("rank_load_paths:with_marlins_preparation", case, ["planned"]))


@pytest.mark.skipif(not has("layers/quantization/online/requantization.py"), reason="too old")
@pytest.mark.parametrize(("tp", "fixes"), [(4, {""}), (8, {"align-shards"})])
def test_requantising_at_load(in_turn, tp, fixes):
    case = layout("nvfp4", 256, 704, tp, "triton").values[0]
    distance, acted = in_turn("rank_load_paths:requantised", case)
    assert distance < 1e-3 and acted == fixes


@pytest.mark.skipif(version("vllm") < "0.25", reason="it cannot read such a config")
@pytest.mark.parametrize("case", [layout("mxfp8", 256, 1408, 8, "flashinfer_trtllm")])
def test_mxfp8_gets_a_width_that_vllm_can_convert_for_trtllm(in_turn, case):
    pads_itself = has("layers/quantization/utils/flashinfer_utils.py", "align_mxfp8_moe_weights")
    distance, widths = in_turn("rank_load_paths:as_loaded", case)
    assert distance < 1e-3 and widths == {192 if pads_itself else 256}


@pytest.mark.parametrize(
    "case",
    [layout("fp8-block", *sizes, 4, "flashinfer_trtllm") for sizes in ((192, 640), (256, 672))],
)
def test_block_fp8_that_vllm_will_not_shard_in_whole_blocks_loads_right(in_turn, case):
    assert in_turn("rank_load_paths:as_loaded", case, env=STOCK, may_fail=True)
    assert in_turn("rank_load_paths:as_loaded", case)[0] < 1e-3


@pytest.mark.parametrize("case", [layout("fp8-block", 256, 640, 4, "flashinfer_trtllm")])
def test_block_fp8_on_trtllm_stays_refused_with_a_bias_or_lora(in_turn, case):
    biased = in_turn("rank_load_paths:as_loaded", case, True, may_fail=True)
    # From 0.36 vLLM itself takes no padded size for it, and its own error stands.
    assert "would leave out the experts' biases" in biased or "no LoRA or expert bias" in biased
    stock, fixed = (
        in_turn("rank_load_paths:as_loaded", replace(case, lora=True), env=env, may_fail=True)
        for env in (STOCK, {})
    )
    assert stock == fixed != ""
