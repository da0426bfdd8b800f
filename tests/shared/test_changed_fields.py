"""A later vLLM may keep every function that a fix wraps, and change what the fix reads."""

from dataclasses import replace

import pytest

from moepad.harness.lanes import CPU
from moepad.harness.process.host import STOCK
from moepad.matrix.cases import BY_ID
from moepad.shared.registry import FIX_IDS
from moepad.shared.settings import DISABLE, GUARD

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
def test_a_model_that_may_need_the_fix_is_refused(in_ranks, host, fix, case):
    env = {GUARD: "rules", DISABLE: ",".join(set(FIX_IDS) - {fix})}
    errors = [r.error for r in in_ranks(PROGRAM, case, host=host, env=env, may_fail=True)]
    assert any(x.startswith("RefusedError") and f"{fix} is NOT applied" in x for x in errors)


def test_a_model_that_needs_none_loads_as_stock(in_ranks, host):
    case = replace(BY_ID["control-aligned-marlin"], tp=1)
    stock = in_ranks(PROGRAM, case, host=host, env=STOCK)[0]
    result = in_ranks(PROGRAM, case, host=host, env={GUARD: "rules"})[0]
    weights, fixes = result.value
    assert weights == stock.value[0]
    assert (fixes["align-shards"].hook, fixes["align-shards"].layers) == ("unrecognised", set())
    assert "align-shards is NOT applied" in result.log


@pytest.mark.fault("reload-trtllm")
def test_reload_padding_needs_no_field(in_ranks, host):
    result = in_ranks("rank_loading:load_twice", "reload-trtllm", host=host)[0]
    assert result.value["same"]
    assert "reload-padding took effect" in result.log


@pytest.mark.fault("w4a16")
def test_a_layer_whose_zero_fill_cannot_be_checked_is_refused(in_ranks):
    [result] = in_ranks("rank_changed_vllm:pad_of_a_nameless_layer", "w4a16", may_fail=True)
    assert "aiter-intermediate-pad is NOT applied: it cannot read the padding" in result.error
