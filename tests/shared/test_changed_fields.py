"""A later vLLM may keep every function that a fix wraps, and change what the fix reads."""

import pytest

from moepad.matrix import runner
from moepad.matrix.lanes import CPU
from moepad.shared.registry import FIX_IDS
from moepad.shared.settings import DISABLE, STRICT

PROGRAM = "rank_changed_vllm:load_everything"
CASES = {
    "finalize-width": "modular-without-dp",
    "aiter-intermediate-pad": "w4a16",
    "split-quant-group": "split-352-tp2",
    "gate-up-padding": "nvfp4-176-to-192",
    "lora-slice": "fused-lora-tp1",
}
# gate-up-padding tries vLLM's function on every release, so it needs no fault.
FIXES = [
    pytest.param(fix, case, marks=[pytest.mark.fault(case)] * (fix != "gate-up-padding"))
    for fix, case in CASES.items()
]
UNPACK = "num_experts, hidden_size, intermediate = w2.shape"


@pytest.fixture(scope="module")
def host(edited_vllm, make_host):
    folder = edited_vllm(
        ("**/*.py", "hidden_dim_unpadded", "hidden_dim_logical"),
        ("**/*.py", "intermediate_size_per_partition_unpadded", "logical_shard_size"),
        ("**/flashinfer_utils.py", UNPACK, f"{UNPACK}; assert hidden_size % 128 == 0"),
    )
    with make_host(CPU, folder) as host:
        yield host


@pytest.mark.parametrize(("fix", "case"), FIXES)
def test_the_fix_says_so_and_the_layer_loads_as_stock(in_ranks, host, fix, case):
    stock = in_ranks(PROGRAM, case, host=host, env=runner.STOCK)[0]
    result = in_ranks(PROGRAM, case, host=host)[0]
    weights, entries = result.value
    assert weights == stock.value[0]
    assert (entries[fix].hook, entries[fix].layers) == ("unrecognised", set())
    assert f"{fix} is NOT applied" in result.log


@pytest.mark.parametrize(("fix", "case"), FIXES)
def test_strict_mode_refuses(in_ranks, host, fix, case):
    env = {STRICT: "1", DISABLE: ",".join(set(FIX_IDS) - {fix})}
    error = in_ranks(PROGRAM, case, host=host, env=env, may_fail=True)[0].error
    assert error.startswith(f"RefusedError: moepad: {fix} is NOT applied")


@pytest.mark.fault("reload-trtllm")
def test_reload_padding_needs_no_field(in_ranks, host):
    result = in_ranks("rank_loading:load_twice", "reload-trtllm", host=host)[0]
    assert result.value["same"]
    assert "reload-padding took effect" in result.log


@pytest.mark.fault("w4a16")
def test_the_pad_stays_when_the_zero_fill_cannot_be_checked(in_ranks):
    arguments = ("rank_changed_vllm:pad_of_a_nameless_layer", "w4a16")
    stock, result = in_ranks(*arguments, env=runner.STOCK)[0], in_ranks(*arguments)[0]
    assert result.value == stock.value > 0
    assert "aiter-intermediate-pad is NOT applied" in result.log
