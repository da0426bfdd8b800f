from dataclasses import replace

import pytest

from moepad.harness.lanes import CPU
from moepad.matrix import runner
from moepad.matrix.cases import BY_ID


@pytest.mark.parametrize(
    "name",
    [
        "split-352-tp2",
        "shared-experts-dp2",
        "control-aligned-hidden",
        "reload-aiter",
        "gpt-oss-lora-tp2",
    ],
)
def test_ranks_in_turn_give_what_real_processes_give(cpu_host, name):
    job = runner.make_job(BY_ID[name], CPU)
    apart, in_turn = (
        cpu_host.run(runner.job_group(j, {})) for j in (job, replace(job, in_turn=True))
    )
    assert len(in_turn) == 1 < len(apart)
    assert not in_turn[0].error, in_turn[0].log

    def by_call(results):
        return {(o.mode, o.batch, o.dp_rank): o.values.tobytes() for o in runner.outputs(results)}

    assert by_call(in_turn) == by_call(apart) != {}
