"""`moepad explain`, on what the matrix's ranks and the hunt's really logged."""

import gzip
import io
import json
import re
import tracemalloc
from pathlib import Path

import pytest

from moepad.cli.main import main
from moepad.matrix import runner
from moepad.matrix.cases import BY_ID
from moepad.preflight import log_scan
from moepad.preflight.explain import explain

HERE = Path(__file__).parent
NOISE = "(APIServer pid=7) INFO 01-01 00:00:00 [loggers.py:1] Avg prompt throughput: 1.0 tokens/s\n"


def ids(text, **given):
    return [each.finding.id for each in explain(io.BytesIO(text.encode()), **given).found]


def as_two_workers(log, other):
    """With prefixes and colours, and another rank's lines between all of its own."""
    lines = log.splitlines()
    return "".join(
        f"\x1b[1;36m(Worker_TP0 pid=1)\x1b[0;0m ERROR {line}\r\n(Worker_TP1 pid=2) {other}\n"
        for line in lines
    )


@pytest.mark.parametrize(
    ("case_id", "finding"),
    [
        pytest.param(case_id, finding, marks=pytest.mark.fault(case_id))
        for case_id, finding in (
            ("modular-without-dp", "finalize-width"),
            ("shared-experts-dp2", "finalize-width"),
            ("align-ct-int4-384-tp2", "align-shards"),
            ("align-nvfp4-cutlass", "nvfp4-gated-alignment"),
        )
    ],
)
def test_logs_of_the_matrix(cpu_host, case_id, finding):
    job = runner.make_job(BY_ID[case_id], cpu_host.lane)
    log = cpu_host.run(runner.job_group(job, runner.STOCK))[0].log
    assert ids(log) == ids(as_two_workers(log, "Traceback (most recent call last):")) == [finding]


def test_logs_of_the_hunt():
    """Tracebacks from an H200, without their source lines. The last ones are not about padding."""
    logs = json.loads((HERE.parent / "stored/hunt-logs.json").read_text())
    assert len(logs) > 10
    assert {name: ids(each["log"]) for name, each in logs.items()} == {
        name: each["findings"] for name, each in logs.items()
    }


@pytest.mark.parametrize(
    "error",
    [
        "RuntimeError: The size of tensor a (7) must match the size of tensor b (9) at dimension 1",
        "RuntimeError: Invalid thread config: thread_m_blocks = 1",
        "torch.AcceleratorError: CUDA error: misaligned address",
        "ValueError: Weight output_partition_size = 64 is not divisible by weight quantization "
        "block_n",
        "torch.OutOfMemoryError: CUDA out of memory",
    ],
)
def test_the_same_words_from_other_code_are_not_claimed(error):
    log = f'Traceback (most recent call last):\n  File "vllm/layers/linear.py", line 1\n{error}'
    assert (
        ids(as_two_workers(log, "File fused_moe/cutlass_moe.py in _finalize shared_experts")) == []
    )


def started(model, more=""):
    arguments = f"{{'model_tag': '{model}', 'tensor_parallel_size': 16{more}}}"
    return (
        f"(APIServer pid=7) INFO [utils.py:1] non-default args: {arguments}\n"
        "(EngineCore pid=8) INFO [core.py:1] Initializing a V1 LLM engine (v0.32.0) with config:\n"
        "(Worker pid=9) INFO [mxfp4.py:1] Using 'FLASHINFER_TRTLLM_MXFP4_MXFP8' Mxfp4 MoE "
        "backend.\n"
    )


def test_a_server_that_starts_but_talks_garbage(tmp_path, capsys):
    more = ", 'kernel_config': KernelConfig(moe_backend='auto', mode=<Mode.A: 3>)"
    log = started(HERE / "models/deepseek-v4.1-flash.json", more)
    (tmp_path / "log.gz").write_bytes(gzip.compress((log + NOISE).encode()))
    assert main(["explain", str(tmp_path / "log.gz"), "--json"]) == 1
    [finding] = json.loads(capsys.readouterr().out)["findings"]
    assert (finding["id"], finding["handled"], finding["evidence"]) == (
        "split-quant-group",
        True,
        None,
    )
    assert "--enable-expert-parallel" in finding["cure"]
    assert ids(log + "INFO moepad: split-quant-group took effect: 2304 columns\n") == []
    assert ids(log.replace("}", "", 1)) == []


def test_no_match_exits_3_and_a_missing_file_2(tmp_path, capsys):
    (tmp_path / "log").write_bytes(NOISE.encode() + b"\xff\x00")
    assert main(["explain", str(tmp_path / "log")]) == 3
    assert "nothing in this log matches" in capsys.readouterr().out
    assert main(["explain", str(tmp_path / "absent")]) == 2


ERROR = "NotImplementedError: Intermediate size padding for w1 and w3\n"


@pytest.mark.parametrize("before", range(-70, 10, 9))
def test_a_line_across_two_chunks(before):
    filler = "x" * (log_scan.CHUNK + before - 1) + "\n"
    [found] = explain(io.BytesIO((filler + ERROR + NOISE).encode())).found
    assert re.sub(r"\s", "", found.evidence) == re.sub(r"\s", "", ERROR)


@pytest.mark.parametrize("line", [NOISE, "x" * 64], ids=["lines", "one line"])
def test_it_streams(line):
    class Long(io.RawIOBase):
        block, left = (line * (log_scan.CHUNK // len(line))).encode(), 64

        def read(self, size):
            self.left -= 1
            return self.block if self.left > 0 else ERROR.encode() * (self.left == 0)

    tracemalloc.start()
    found = explain(Long()).found
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(found) == 1 and peak < 40e6  # for a quarter of a gigabyte
