from dataclasses import replace

import pytest

from moepad.harness.process.host import STOCK
from moepad.matrix.cases import BY_ID, SMALL
from tools.bench import plan

pytestmark = pytest.mark.fault("modular-without-dp")
DP2 = replace(BY_ID["gpt-oss-dp2-ep-inductor"], experts=replace(SMALL, hidden=2880))


def test_a_tolerant_copy_passes_eagerly_but_fails_inductor_and_opcheck(in_ranks):
    def run(mode):
        return in_ranks("rank_finalize_width:tolerant_copy", DP2, mode, env=STOCK, may_fail=True)[0]

    assert run("eager").value == [(7, 2880), (3, 2880)]
    assert "expected size 3072==2880" in run("compiled").error
    assert "test_faketensor failed" in run("opcheck").error


@pytest.mark.parametrize("hidden", [288, 2880, 3040])
def test_the_op_returns_a_tensor_of_its_own_at_the_emitted_width(in_ranks, hidden):
    batches = ((5, 1), (0, 2), (0, 0))
    case = replace(DP2, experts=replace(SMALL, hidden=hidden), batches=batches)
    for result in in_ranks("rank_finalize_width:op_outputs", case):
        rows = [tokens[result.rank] for tokens in batches]
        assert result.value == [((n, hidden), (hidden, 1), n * hidden * 2) for n in rows]


def test_one_buffer_and_no_extra_copy(cpu_host):
    found = plan.count_memory(cpu_host, (64,))
    output = 64 * 2880 * 2
    alone = {"allocations": 1, "bytes_copied": 0, "peak_bytes": output}
    assert found["no DP"]["ours"]["64"] == alone
    ours, report = (found["DP2+EP"][name]["64"] for name in ("ours", "report"))
    assert ours["allocations"] == report["allocations"] - 1
    assert ours["bytes_copied"] == report["bytes_copied"]


@pytest.mark.parametrize(
    ("case", "modules"),
    [
        (BY_ID["modular-without-dp"], ["moepad.cuda_fix.finalize_width"]),
        (
            replace(
                BY_ID["modular-without-dp"], experts=replace(SMALL, hidden=512, renormalize=False)
            ),
            [],
        ),
        (BY_ID["control-monolithic"], []),
        (BY_ID["w4a16"], []),
    ],
    ids=["mended", "aligned", "monolithic", "aiter"],
)
def test_only_a_mended_kernel_runs_our_code_per_call(in_ranks, case, modules):
    assert in_ranks("rank_finalize_width:our_frames_per_call", case)[0].value == modules


@pytest.mark.parametrize("name", ["modular-without-dp", "w4a16"])
@pytest.mark.gpu
def test_no_host_sync(in_ranks, lane_host, name):
    if lane_host.lane.name != "gpu":
        pytest.skip("needs --lane gpu")

    def run(planted):
        program = "rank_finalize_width:under_sync_watch"
        return in_ranks(program, name, planted, host=lane_host, may_fail=True)[0]

    assert run(False).value == (5, BY_ID[name].experts.hidden)
    assert "synchronizing" in run(True).error


def test_a_reload_frees_the_old_kernel_without_the_collector(in_ranks):
    assert in_ranks("rank_finalize_width:replaced_kernel_is_freed", "modular-without-dp")[0].value
