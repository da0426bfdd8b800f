"""`moepad explain`, on what the matrix's ranks and the hunt's really logged."""

import gzip
import io
import json
import re
import tracemalloc
from pathlib import Path

import pytest

from moepad.cli.main import main
from moepad.harness.process.host import STOCK
from moepad.matrix import runner
from moepad.matrix.cases import BY_ID
from moepad.preflight import log_scan
from moepad.preflight.explain import explain
from moepad.preflight.inputs import log_lines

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
    log = cpu_host.run(runner.job_group(job, STOCK))[0].log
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
    filler = "x" * (log_lines.CHUNK + before - 1) + "\n"
    [found] = explain(io.BytesIO((filler + ERROR + NOISE).encode())).found
    assert re.sub(r"\s", "", found.evidence) == re.sub(r"\s", "", ERROR)


@pytest.mark.parametrize("line", [NOISE, "x" * 64], ids=["lines", "one line"])
def test_it_streams(line):
    class Long(io.RawIOBase):
        block, left = (line * (log_lines.CHUNK // len(line))).encode(), 2**28 // log_lines.CHUNK

        def read(self, size):
            self.left -= 1
            return self.block if self.left > 0 else ERROR.encode() * (self.left == 0)

    tracemalloc.start()
    found = explain(Long()).found
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(found) == 1 and peak < 40e6  # for a quarter of a gigabyte


def crash(error, *frames):
    """Each frame is a file of vLLM's `model_executor`, with or without its source line."""
    lines = ["Traceback (most recent call last):"]
    for frame in frames:
        file, _, source = frame.partition(" ")
        lines += [f'  File "/lib/vllm/model_executor/{file}", line 3, in __init__', f"    {source}"]
    return "".join(f"(Worker_TP1 pid=9) ERROR {line}\n" for line in (*lines, error))


UNEVEN = "AssertionError: 100 is not divisible by 3"
BLOCKS = "ValueError: Weight input_size_per_partition = 96 is not divisible by weight quantization "
BLOCKS += "block_k = 128."
NO_KERNEL = (
    "ValueError: Failed to find a kernel that can implement the WNA16 linear layer. Reasons:\n"
    "(Worker_TP1 pid=9) ERROR MarlinLinearKernel cannot implement due to: "
)
CUT_GROUP = NO_KERNEL + "Weight input_size_per_partition = 96 is not divisible by group_size = 64"
MODEL, LINEAR = "models/qwen3_moe.py ", "layers/linear.py"
MLP = (MODEL + "self.mlp = Qwen3MoeMLP(", MODEL + "self.down_proj = RowParallelLinear(", LINEAR)
SHARED = (MODEL + "self.shared_expert = Qwen3MoeMLP(", *MLP[1:])
ATTENTION = MODEL + "self.self_attn = Qwen3MoeAttention("
IN_VL = "models/qwen3_vl.py self.language_model = Qwen3LLMForCausalLM("
VOCABULARY = crash(UNEVEN, MODEL, "layers/vocab_parallel_embedding.py")
MARLIN = "RuntimeError: Invalid thread config: thread_k = -1 for MKN = [8, {}, {}] and num_bits = 4"
SIZES = "RuntimeError: The size of tensor a ({}) must match the size of tensor b ({}) at dim 1"
LOADER = 'layers/fused_moe/routed_experts.py", line 1, in _load_w2'


@pytest.mark.parametrize(
    ("log", "finding", "layer"),
    [
        (VOCABULARY, "pad-vocab", "vocabulary"),
        (crash(UNEVEN, IN_VL, "layers/vocab_parallel_embedding.py"), "pad-vocab", "vocabulary"),
        *((crash(x, *MLP), "pad-dense", "dense MLP") for x in (UNEVEN, BLOCKS, CUT_GROUP)),
        (crash(UNEVEN, IN_VL, *MLP), "pad-dense", "dense MLP"),
        (crash(CUT_GROUP, *SHARED), "pad-dense", "shared expert"),
        (crash(BLOCKS, *SHARED), "shared-expert-split", "shared expert"),
        (crash(BLOCKS, ATTENTION, LINEAR), "pad-heads", "attention"),
        (crash("AssertionError", MODEL + "assert num_heads % tp_size == 0"), "pad-heads", "atten"),
        (crash(UNEVEN, "layers/mamba/mamba_utils.py"), "pad-mamba-heads", "Mamba"),
        (crash(UNEVEN, "models/qwen3_vl.py"), "replicate-vision", "vision"),
        (crash(UNEVEN, MODEL + "self.visual = Tower(", *MLP), "replicate-vision", "vision"),
        (crash(MARLIN.format(64, 192), "layers/fused_moe/x.py"), "marlin-alignment", "routed"),
        (crash(SIZES.format(5, 6), LOADER), "align-shards", "routed"),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_it_names_the_layer(log, finding, layer):
    [found] = explain(io.BytesIO(log.encode())).to_json()["findings"]
    assert found["id"] == finding and found["layer"].startswith(layer)
    assert found["layer"] in found["detail"]


@pytest.mark.parametrize(
    "log",
    [
        crash(MARLIN.format(192, 2048), "layers/fused_moe/experts/marlin_moe.py"),
        crash(MARLIN.format(96, 2048), MODEL, LINEAR),
        crash(SIZES.format(512, 4096), LOADER),
        crash(SIZES.format(3072, 2880), 'models/gpt_oss.py", line 1, in load_weights'),
        crash(NO_KERNEL + "it requires capability 80", *MLP),
        crash(UNEVEN, "models/llava.py"),
        VOCABULARY.replace("ERROR", "WARNING"),
    ],
    ids=["whole tiles", "no expert", "packed", "loading", "an old GPU", "no layer", "harmless"],
)
def test_a_look_alike_is_not_claimed(log):
    assert ids(log) == []


@pytest.mark.parametrize(
    ("name", "handled"), [("Qwen3MoeForCausalLM", True), ("OlmoeForCausalLM", False), ("", False)]
)
def test_heads_are_called_mended_only_in_an_architecture_that_is_padded(name, handled):
    log = f"INFO Resolved architecture: {name}\n" + crash(UNEVEN, ATTENTION)
    [found] = explain(io.BytesIO(log.encode())).found
    assert (found.finding.handled, "install" in found.cure) == (handled, handled)


def test_a_refusal_outranks_the_error_that_it_follows():
    refusal = "RefusedError: moepad: pad-dense: (96 is not divisible by 64). Drop --enable-lora."
    [found] = explain(io.BytesIO((crash(UNEVEN, *MLP) + crash(refusal)).encode())).found
    assert not found.finding.handled and found.cure.endswith("Drop --enable-lora.")


def each_line(shape):
    return lambda log, pod: "".join(shape(line, pod) + "\n" for line in log.splitlines())


COLLECTORS = {
    "kubectl": each_line(lambda line, pod: f"[pod/{pod}/vllm] 2026-01-02T03:04:05.6Z {line}"),
    "compose": each_line(lambda line, pod: f"\x1b[36m{pod}  | \x1b[0m{line}"),
    "stern": each_line(lambda line, pod: f"{pod} vllm {line}"),
    "journal": each_line(lambda line, pod: f"Jan 02 03:04:05 {pod} vllm[7]: {line}"),
    "fluent": each_line(lambda x, pod: json.dumps({"log": x, "kubernetes": {"pod_name": pod}})),
    "records": lambda log, pod: f"[pod/{pod}/vllm] {json.dumps({'exc_info': log})}\n",
}


@pytest.mark.parametrize("collect", COLLECTORS.values(), ids=COLLECTORS)
def test_each_pods_latest_start_is_judged(collect):
    garbage = started(HERE / "models/deepseek-v4.1-flash.json")
    sound = garbage.replace("16", "2")
    log = [
        (sound + VOCABULARY, "chat-0"),
        (garbage, "chat-1"),
        (sound + crash(UNEVEN, *MLP), "chat-2"),
        (sound + "INFO moepad: split-quant-group took effect: 2304 columns\n", "chat-0"),
    ]
    found = explain(io.BytesIO("".join(collect(*each) for each in log).encode()))
    where = {x.finding.id: re.findall(r"chat-\d", str(x.pods)) for x in found.found}
    assert where == {"split-quant-group": ["chat-1"], "pad-dense": ["chat-2"]}
    assert [start.earlier for start in found.starts] == [("pad-vocab",), (), ()]


def test_a_restart_that_went_well_leaves_a_note(tmp_path, capsys):
    again = "INFO Launching vLLM (v0.32.0) headless multiproc executor, with head node address\n"
    (tmp_path / "log").write_text(VOCABULARY + again)
    assert main(["explain", str(tmp_path / "log")]) == 3
    assert "an earlier start had pad-vocab" in capsys.readouterr().out


def cut_gzip(log):
    rest = "".join(f"INFO request {n * 7919 % 10007}\n" for n in range(5000))
    return gzip.compress((log + rest).encode())[:-3000]


@pytest.mark.parametrize(
    "save",
    [
        *(lambda log, code=code: log.encode(code) for code in ("utf-16", "utf-16-le", "utf-8-sig")),
        lambda log: ("\ufeff" + log.replace("\n", "\r\n")).encode("utf-16-be"),
        lambda log: gzip.compress(log.encode("utf-16")),
        lambda log: b"\0" * 5000 + log.encode(),
        lambda log: each_line(lambda x, _: json.dumps({"log": x + "\n"}))(log, "").encode(),
        cut_gzip,
    ],
)
def test_however_it_was_saved(tmp_path, capsys, save):
    more = ", 'api_key': ['hunter2']"
    log = started(HERE / "models/deepseek-v4.1-flash.json", more) + VOCABULARY
    (tmp_path / "log").write_bytes(save(log))
    assert main(["explain", str(tmp_path / "log"), "--json"]) == 1
    out, err = capsys.readouterr()
    assert [x["id"] for x in json.loads(out)["findings"]] == ["pad-vocab", "split-quant-group"]
    assert ("cut short" in err) == (save is cut_gzip) and "hunter2" not in out + err


def test_a_gzip_with_nothing_to_read_exits_2(tmp_path):
    (tmp_path / "log").write_bytes(gzip.compress(VOCABULARY.encode())[:11])
    assert main(["explain", str(tmp_path / "log")]) == 2


def test_a_fault_after_thousands_of_look_alikes():
    alike = crash(UNEVEN, "models/llava.py") + started("/absent")
    assert ids(alike * 3000 + crash(UNEVEN, "models/llava.py") * 3000 + VOCABULARY) == ["pad-vocab"]


def test_too_many_pods_are_refused(tmp_path, capsys):
    lines = (f"[pod/p{n}/vllm] {ERROR}" for n in range(log_scan.MOST_PODS + 1))
    (tmp_path / "log").write_text("".join(lines))
    assert main(["explain", str(tmp_path / "log")]) == 2
    assert f"over {log_scan.MOST_PODS} pods" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("finding", "words"),
    [
        ("lora-slice", "guard: m, bf16, TP2: BROKEN: lora-slice: a. VLLM_PLUGINS leaves out b."),
        ("kernel-drops-bias", "guard: m, bf16, TP1: BROKEN: kernel-drops-bias: a. Name another."),
        ("finalize-width", "finalize-width is NOT applied: a. This model needs it: b."),
        ("aiter-intermediate-pad", "a.experts: the intermediate padding of w2_weight is not clean"),
    ],
)
def test_a_refusal_for_an_unmended_fault_is_explained_in_its_own_words(
    tmp_path, capsys, finding, words
):
    (log := tmp_path / "server.log").write_text(f"RefusedError: moepad: {words}\n")
    assert main(["explain", str(log), "--json"]) == 1
    [found] = json.loads(capsys.readouterr().out)["findings"]
    assert (found["id"], found["handled"], found["cure"]) == (finding, False, words)


def test_a_log_whose_lines_end_in_bare_carriage_returns():
    logs = json.loads((HERE.parent / "stored/hunt-logs.json").read_text()).values()
    for each in (each for each in logs if each["findings"]):
        assert ids((NOISE + each["log"]).replace("\n", "\r")) == each["findings"]
