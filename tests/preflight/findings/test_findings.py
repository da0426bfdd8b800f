import json
import random
from pathlib import Path
from typing import NamedTuple

import pytest

from moepad.cli.check_text import render
from moepad.preflight import check
from moepad.preflight.findings import model_faults, shares
from moepad.preflight.findings.around import WHEN
from moepad.preflight.findings.faults import FAULTS
from moepad.preflight.findings.hazards import HAZARDS
from moepad.preflight.findings.limits import LIMITS
from moepad.preflight.releases import KNOWN
from moepad.shared.errors import BadInputError
from moepad.shared.registry import FIX_IDS, RETIRED_IDS, load_fix

AITER = "VLLM_ROCM_USE_AITER=1"
OFF = "VLLM_MOEPAD_DISABLE=align-shards"
DEEPEP = "--all2all-backend deepep_high_throughput"
ROOMY = "9999GB"
"""What fits is tested in test_whole_server.py."""
OSS, FLASH = "gpt-oss-120b", "deepseek-v4.1-flash"


class Case(NamedTuple):
    model: str
    where: str
    flags: str
    errors: str = ""
    exit_code: int = 0
    also: str = ""
    """A warning or note that must be there too."""
    hidden: int = 0

    def __str__(self):
        return f"{self.model} {self.where} {self.flags}"


CASES = (
    Case(OSS, "b200 0.26.0", "-dp 8 -ep", "finalize-width"),
    Case(OSS, "b200 0.32.0", "-dp 2", "finalize-width"),
    Case("nemotron-3-nano", "gb10 0.32.0", "--moe-backend flashinfer_b12x", "b12x-alignment"),
    Case("llama-4 modelopt-nvfp4", "gb10 0.32.0", "--moe-backend b12x", "b12x-unsupported", 1),
    Case(OSS, "b200 0.26.0", "-tp 8", also="reload-padding"),
    Case(OSS, "b200 0.26.0", "-tp 8 -ep"),
    Case(OSS, "b200 0.33.0", "-dp 8 -ep"),
    Case(OSS, "b200 0.35.0", "-dp 8 -ep"),
    Case(OSS, "h100 0.26.0", "-dp 8 -ep"),
    Case(OSS, "b200 0.26.0", "-dp 8 -ep --quantization-config.moe.activation mxfp8"),
    Case(OSS, "b200 0.35.0", "-tp 16", "pad-heads", also="padding-waste"),
    Case(OSS, "mi355x 0.32.0", AITER, "aiter-intermediate-pad"),
    Case(OSS, "mi355x 0.36.0", AITER, also="aiter-intermediate-pad"),
    Case(f"{OSS} bf16", "mi300x 0.35.0", AITER, "kernel-drops-bias", 1),
    Case(f"{OSS} bf16", "mi300x 0.36.0", AITER),
    Case(f"{OSS} quark-w4a4", "mi355x 0.36.0", f"{AITER} -tp 8", "kernel-drops-bias", 1),
    Case(
        "qwen3-235b",
        "h200 0.36.0",
        "-dp 8 -ep --load-format sharded_state",
        also="converted-shards",
    ),
    Case("qwen3-235b ct-mxfp6", "h200 0.36.0", "-tp 8"),
    Case("qwen3-235b ct-mxfp6", "h200 0.36.0", "-tp 4 -dp 8", "align-shards"),
    Case(FLASH, "mi355x 0.32.0", f"{AITER} -tp 4", "aiter-intermediate-pad"),
    Case(FLASH, "mi355x 0.32.0", "--moe-backend aiter -tp 4", "aiter-intermediate-pad"),
    Case(FLASH, "mi355x 0.32.0", f"{AITER} -tp 2", also="aiter-scale-layout"),
    Case(FLASH, "mi355x 0.32.0", "-tp 4"),
    Case(FLASH, "mi355x 0.33.0", f"{AITER} -tp 4"),
    Case(FLASH, "mi355x 0.32.0", "VLLM_ROCM_USE_AITER=0 --moe-backend aiter", "no-backend", 1),
    Case(FLASH, "b200 0.35.0", "-tp 16", "split-quant-group"),
    Case(FLASH, "mi355x 0.35.0", f"{AITER} -tp 16 -ep", also="shared-expert-split"),
    Case("nemotron-3-nano", "b200 0.35.0", "-tp 8", "split-quant-group"),
    Case("nemotron-3-nano", "b200 0.35.0", f"{OFF} -tp 8", "split-quant-group", 1),
    Case("nemotron-3-nano", "b200 0.27.1", "", also="trtllm-hidden-padding"),
    Case(
        "nemotron-3-nano",
        "b200 0.30.0",
        "--moe-backend flashinfer_cutedsl",
        "",
        0,
        "cutedsl-alignment",
    ),
    Case(f"{OSS} quark-w4a4", "mi300x 0.25.1", "-tp 8", "shard-overflow", 1),
    Case("gemma-4", "b200 0.25.1", "-tp 2", "gate-up-padding"),
    Case("gemma-4", "b200 0.28.0", "-tp 2", "gate-up-padding"),
    Case("gemma-4", "b200 0.29.0", "-tp 2"),
    Case("gemma-4", "h100 0.28.0", "-tp 2"),
    Case("gemma-4", "b200 0.35.0", "-tp 2 --moe-backend cutlass", "nvfp4-gated-alignment"),
    Case("gemma-4 modelopt-fp8", "h100 0.28.0", "-tp 4"),
    Case("gemma-4 modelopt-fp8", "h100 0.28.0", "-tp 8", "gate-up-padding"),
    Case("gemma-4 bf16", "b200 0.26.0", "", also="flashinfer-cutlass-hang"),
    Case("gemma-4 ct-mxfp4", "b200 0.35.0", "", "cutlass-mxfp4-alignment"),
    Case(f"{OSS} ct-mxfp4", "h100 0.35.0", "", "marlin-alignment", 1),
    Case("qwen3-235b ct-mxfp4", "mi355x 0.35.0", "", "no-weight-layout", 1),
    Case(OSS, "b200 0.35.0", f"-dp 8 -ep {DEEPEP}", also="deepep-combine-width"),
    Case("gemma-4 mxfp4", "h100 0.35.0", "--enable-lora", also="lora-slice"),
    Case(OSS, "h100 0.32.0", "-tp 2 --enable-lora", "lora-slice"),
    Case(OSS, "h100 0.33.0", "-tp 2 --enable-lora"),
    Case(OSS, "h100 0.33.0", "-tp 4 --enable-lora", "lora-slice"),
    Case(OSS, "h100 0.34.0", "-tp 4 --enable-lora"),
    Case(OSS, "h100 0.32.0", "-tp 4 -ep --enable-lora"),
    Case("qwen3-235b", "h100 0.28.0", "-tp 8", "fp8-block-split"),
    Case("qwen3-235b", "h100 0.29.0", "-tp 8", also="fp8-blocks-refined"),
    Case("qwen3-235b", "b200 0.31.0", "-tp 8 --moe-backend deep_gemm", also="padding-waste"),
    Case("qwen3-235b", "h100 0.35.0", "-tp 32", "fp8-block-split"),
    Case("qwen3-235b bf16", "b200 0.28.0", "-tp 8", "trtllm-bf16-alignment"),
    Case("qwen3-235b bf16", "b200 0.29.0", "-tp 8"),
    Case("qwen3-235b bf16", "mi300x 0.31.0", f"{AITER} -tp 8"),
    Case("qwen3-235b bf16", "mi300x 0.31.0", f"{AITER} -tp 8 -dp 2", "aiter-alignment"),
    Case("qwen3-235b bf16", "mi300x 0.32.0", f"{AITER} -tp 8 -dp 2"),
    Case(
        "nemotron-3-nano bf16",
        "h100 0.32.0",
        "-tp 8 -dp 2 --moe-backend flashinfer_cutlass",
        "flashinfer-cutlass-alignment",
    ),
    Case("kimi-k3", "mi355x 0.32.0", f"{AITER} -tp 16", "kimi-rank-floor", 1),
    Case("qwen3-235b gptq-int4", "b200 0.32.0", "-tp 4 -dp 3", "int4-w13-scales"),
    Case("qwen3-235b gptq-int4", "b200 0.32.0", "-tp 8", also="slow-fallback"),
    Case("qwen3-235b", "h100 0.32.0", "-tp 2", "fp8-block-alignment", hidden=2880),
    Case(
        "gemma-4 ct-fp8-channel",
        "h100 0.32.0",
        "-tp 16 --moe-backend humming",
        "pad-dense humming-alignment",
    ),
    Case("qwen3-235b ct-int4", "h100 0.35.0", "-tp 8", "align-shards"),
    Case("qwen3-235b ct-int4", "h100 0.35.0", f"{OFF} -tp 8", "align-shards", 1),
    Case("qwen3-235b ct-int4-asym", "mi300x 0.28.0", "-tp 4", "no-backend", 1),
    Case("qwen3-235b ct-int4-asym", "mi300x 0.29.0", "-tp 4"),
    Case("qwen3-235b ct-int4-asym", "h100 0.28.0", "-tp 4"),
    Case("qwen3-235b awq-int4", "h100 0.32.0", "-tp 16 -dp 3", "align-shards"),
    Case("qwen3-235b", "h100 0.32.0", "-dp 5", "align-shards"),
    Case("qwen3-235b awq-int4", "mi300x 0.32.0", "-tp 8 -ep", "zero-points-under-ep", 1),
    Case(
        "gemma-4 ct-fp8-channel",
        "h100 0.32.0",
        "-tp 8 --moe-backend cutlass",
        "cutlass-fp8-alignment",
    ),
    Case(
        "qwen3-235b mxfp4",
        "h100 0.32.0",
        "-tp 8 -dp 3 --moe-backend triton_unfused",
        "triton-mxfp4-alignment",
    ),
    Case("qwen3-235b modelopt-mxfp8", "b200 0.32.0", "-tp 8", "mxfp8-alignment"),
    Case("qwen3-235b bf16", "h100 0.24.0", "-tp 8 -q fp8_per_block", "fp8-blocks-at-load", 1),
    Case("qwen3-235b bf16", "h100 0.32.0", "--moe-backend batched_triton", "no-token-batching", 1),
    Case("kimi-k3", "b200 0.32.0", "-tp 32", also="padding-waste"),
    Case("inkling", "h100 0.35.0", "-tp 4 -q fp8_per_block"),
    Case("inkling", "h100 0.35.0", "-tp 8 -q fp8_per_block", "loader-ignores-padding", 1),
    Case("inkling fp8-block", "h100 0.28.0", "-tp 8", "fp8-block-split", 1),
    Case("qwen3-235b bf16", "b200 0.35.0", "-tp 32 -q mxfp4", also="padding-waste"),
    Case("qwen3-235b bf16", "b200 0.27.1", "-q mxfp4", "", 3),
    Case("qwen3-235b bf16", "h100 0.32.0", "-q mxfp4 --moe-backend humming", "no-weight-layout", 1),
    Case("qwen3-235b bf16", "h100 0.32.0", "-q mxfp4 --moe-backend marlin"),
    Case("qwen3-235b bf16", "b200 0.35.0", "-tp 8 -q nvfp4_per_token"),
    Case("qwen3-235b bf16", "b200 0.35.0", "-tp 32 -dp 2 -q nvfp4_per_token", "nvfp4-at-load"),
    Case("qwen3-235b bf16", "h100 0.35.0", "-q nvfp4_per_token", "no-backend", 1),
    Case("qwen3-235b bf16", "a100 0.35.0", "-tp 8 -q int8_per_channel_weight_only"),
    Case("qwen3-235b bf16", "mi300x 0.35.0", "-q int8_per_channel_weight_only", "no-backend", 1),
)


def report_on(model, name, where, flags="", **changes):
    gpu, vllm = where.split()
    return check(model(name, **changes), flags, gpu=f"{gpu} {ROOMY}", vllm=vllm, env={})


@pytest.mark.parametrize("case", CASES, ids=str)
def test_findings(model, case):
    changes = {"hidden_size": case.hidden} if case.hidden else {}
    report = report_on(model, case.model, case.where, case.flags, **changes)
    assert " ".join(f.id for f in report.findings if f.severity == "error") == case.errors
    assert report.exit_code == (case.exit_code or (3 if report.left_out else 0))
    assert not case.also or case.also in [f.id for f in report.findings if f.severity != "error"]


def test_every_rule_has_a_case_and_every_fix_a_rule():
    rules = {*FAULTS, *(limit.id for limit in LIMITS)}
    rules |= {rule.__name__.replace("_", "-") for rule in HAZARDS}
    assert rules <= {name for case in CASES for name in (*case.errors.split(), case.also)}
    in_a_model = {rule.__name__.replace("_", "-") for rule in model_faults.WITH_A_FIX}
    assert {*FAULTS, *WHEN, *shares.WHEN, *in_a_model} == {*FIX_IDS, *RETIRED_IDS}


def test_a_fixed_finding_carries_the_fixs_record(model):
    finding = report_on(model, OSS, "b200 0.26.0", "-dp 8 -ep").findings[0]
    fix = load_fix("finalize-width")
    assert (finding.symptom, finding.upstream, finding.handled) == (fix.symptom, fix.upstream, True)


@pytest.mark.parametrize(
    ("variable", "handled"),
    [
        ("VLLM_MOEPAD_DISABLE=finalize-width", False),
        ("VLLM_MOEPAD_DISABLE=all", False),
        ("VLLM_MOEPAD_DISABLE=lora-slice", True),
        ("VLLM_PLUGINS=moepad_rocm", False),
        ("VLLM_PLUGINS=other,moepad_cuda", True),
    ],
)
def test_a_fix_that_will_not_run_mends_nothing(model, variable, handled):
    report = report_on(model, OSS, "b200 0.26.0", f"{variable} -dp 8 -ep")
    assert (report.findings[0].handled, report.exit_code) == (handled, 0 if handled else 1)


@pytest.mark.parametrize(
    ("name", "vllm", "flags", "live", "allocated", "pads"),
    [
        (OSS, "0.33.0", "", [2880], 3072, [128, 384, 0]),
        (OSS, "0.34.0", "", [2880], 3072, [128, 192, 0]),
        (OSS, "0.32.0", "VLLM_MOEPAD_AITER_SCOPE=bias-free", [2880], 3072, [128, 384, 128]),
        (OSS, "0.32.0", "VLLM_MOEPAD_DISABLE=all -tp 2", [1440] * 2, 1536, [128, 64, 64]),
        (OSS, "0.32.0", "-tp 4", [736, 736, 736, 672], 768, [128, 0, 0]),
        (OSS, "0.32.0", "-tp 8", [384] * 7 + [192], 512, [128, 128, 0]),
        (FLASH, "0.32.0", "-tp 4", [576] * 4, 640, [0, 64, 0]),
        (FLASH, "0.32.0", "-tp 4 -dp 2", [288] * 8, 384, [0, 64, 0]),
        ("kimi-k3", "0.35.0", "-tp 16", [192] * 16, 256, [0, 64, 64]),
    ],
)
def test_sizes_and_aiter_pads(model, name, vllm, flags, live, allocated, pads):
    data = report_on(model, name, f"mi355x {vllm}", f"{AITER} {flags}").to_json()
    assert (data["intermediate"]["live"], data["intermediate"]["allocated"]) == (live, allocated)
    assert list(data["aiter"].values()) == pads


def test_a_doubled_pad_over_live_columns_is_an_error_without_bias(model):
    args = ("qwen3-235b quark-w4a4", "mi355x 0.31.0", f"{AITER} -tp 8 -ep")
    finding = report_on(model, *args, moe_intermediate_size=640).findings[0]
    assert (finding.id, finding.severity) == ("aiter-intermediate-pad", "error")
    assert "covers 128 live" in finding.detail


def test_a_mended_size_names_the_new_widths_and_still_describes_stock(model):
    report = report_on(model, "gemma-4", "b200 0.35.0", "-tp 2 --moe-backend cutlass")
    data, [finding] = report.to_json(), report.findings
    assert (data["verdict"], data["intermediate"]["allocated"]) == ("mended", 352)
    assert (data["aligned"]["live"], data["aligned"]["allocated"]) == ([352, 352], 384)
    assert (
        "2 ranks get 352 (padded with zeros to 384), on VLLM_CUTLASS; padding takes up to "
        f"{data['aligned']['padding_gib']:.2f} GiB" in finding.plugin
    )


@pytest.mark.parametrize(("gpu", "errors"), [("h100", ["align-shards"]), ("a100", [])])
def test_one_halved_awq_group_on_a_rank_is_an_error_only_on_humming(model, gpu, errors):
    args = ("qwen3-235b awq-int4", f"{gpu} 0.32.0", "-tp 8")
    report = report_on(model, *args, moe_intermediate_size=256)
    assert [f.id for f in report.findings if f.severity == "error"] == errors


def test_gib_lost(model):
    weights = 40 * 384 * 3 * 5120 * (640 - 576)
    data = report_on(model, FLASH, "mi355x 0.32.0", f"{AITER} -tp 4").to_json()
    assert data["padding_gib"] == pytest.approx((weights / 2 + weights / 32) / 2**30, abs=1e-3)
    halved = report_on(model, FLASH, "mi355x 0.32.0", f"{AITER} -tp 4 -pp 2").to_json()
    assert halved["padding_gib"] == pytest.approx(data["padding_gib"] / 2, abs=1e-3)


def test_layers_of_another_format_are_checked_too(model):
    config = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["layers.0.mlp.experts"]}
    report = report_on(model, "qwen3-235b", "b200 0.28.0", "-tp 8", quantization_config=config)
    assert report.to_json()["model"]["format"] == "nvfp4"
    assert [f.id for f in report.findings] == ["trtllm-bf16-alignment"]
    assert "bf16 layers" in report.findings[0].detail


@pytest.mark.parametrize(("gpu", "width"), [("a100", 320), ("h100", 320), ("a10", 384)])
def test_marlin_pads_deepseek_v4_less_on_two_chips(model, gpu, width):
    report = report_on(model, FLASH, f"{gpu} 0.35.0", "-tp 8 --moe-backend marlin")
    assert report.to_json()["intermediate"]["allocated"] == width


def test_experts_of_a_second_size_are_checked_too(model):
    folder = model(
        "qwen3-235b ct-int4",
        moe_intermediate_size=[1536, 640],
        model_type="ernie4_5_moe_vl",
        architectures=["Ernie4_5_VLMoeForConditionalGeneration"],
    )
    [error] = check(folder, "-tp 4", gpu=f"a100 {ROOMY}", vllm="0.32.0", env={}).findings
    assert error.id == "align-shards" and error.detail.startswith("in the experts of 640,")


def test_every_deployment_gets_a_report_whose_shards_add_up(model):
    here, rng, reports = Path(__file__).parents[1], random.Random(0), 0
    names = sorted(path.stem for path in (here / "models").iterdir() if path.stem != "dense")
    formats = list(json.loads((here / "quantisations.json").read_text()))
    for _ in range(1500):
        spec = f"{rng.choice(names)} {rng.choice(['', rng.choice(formats)])}"
        where = (
            f"{rng.choice(['b200', 'h100', 'mi300x', 'mi355x'])} {rng.choice(list(KNOWN.values()))}"
        )
        flags = [f"-tp {2 ** rng.randrange(6)} -dp {rng.choice([1, 1, 2, 3, 8])}"]
        flags += rng.sample(["-ep", AITER, "--enable-lora", "--moe-backend triton", "", ""], 2)
        try:
            report = report_on(model, spec, where, " ".join(flags))
        except BadInputError as error:
            assert "is impossible" in str(error)
            continue
        reports += 1
        data = report.to_json()
        sizes = data["intermediate"]
        if aligned := data["aligned"]:
            sizes = aligned | {"logical": data["model"]["intermediate"]}
        assert "Result" in render(report, report.exit_code)
        if sizes and report.exit_code == 0:
            assert sum(sizes["live"]) == sizes["logical"]
            assert max(sizes["live"]) <= sizes["allocated"]
    assert reports > 1000
