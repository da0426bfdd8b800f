"""Layouts from public reports, with controls. The labels are model-labelled, from each report or
from vLLM's source; none was run on its reporter's GPU.
"""

import json

import pytest

from moepad.preflight import Verdict, check


def config(architecture, hidden, size, experts, quantisation=None, **more):
    sizes = {"hidden_size": hidden, "moe_intermediate_size": size, "num_experts": experts}
    table = {"architectures": [architecture], "num_hidden_layers": 48, "num_experts_per_tok": 8}
    return table | sizes | more | {"quantization_config": quantisation}


NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
WEIGHTS = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}
INT4 = {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": WEIGHTS}}}
LAYERS = {"model.layers.0.mlp.experts": "NVFP4", "mtp.layers.0.mlp.experts": "FP8_BLOCK_SCALES"}
MIXED = NVFP4 | {
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {name: {"quant_algo": algorithm} for name, algorithm in LAYERS.items()},
}
NEXT, SMALL = ("Qwen4ExpForCausalLM", 2560, 640, 512), ("Qwen3MoeForCausalLM", 2048, 768, 128)
HY3 = config(
    "HYV3ForCausalLM", 4096, 1536, 192, {"quant_method": "fp8", "activation_scheme": "static"}
)
SHARED = config(
    "Qwen3_5MoeForCausalLM", 2048, 512, 256, BLOCKS, shared_expert_intermediate_size=512
)
STEP = config("Step3p7FlashForCausalLM", 4096, 1280, 288, NVFP4, swiglu_limits=[0] * 46 + [7, 7])
ONE_GROUP = config("Qwen3_5MoeForCausalLM", 4096, 1024, 512, GPTQ)
AITER, MTP = "VLLM_ROCM_USE_AITER=1", """--speculative-config '{"method": "mtp"}'"""

# fmt: off
REPORTS = [
    ("vllm#57125", config(*NEXT, NVFP4), "rtx5090 0.29.0 -tp 4", "nvfp4-gated-alignment"),
    ("vllm#54178", config(*NEXT, BLOCKS), "l40s 0.29.0 -tp 8", "fp8-block-split"),
    ("vllm#44763", config(*SMALL), "h100 0.24.0 -tp 4 -q fp8_per_block", "fp8-blocks-at-load"),
    ("vllm#44763", config(*SMALL), "h100 0.25.1 -tp 4 -q fp8_per_block", None),
    ("aiter#3202", HY3, f"mi355x 0.24.0 -tp 8 {AITER}", "aiter-alignment"),
    ("aiter#3202", HY3, f"mi355x 0.35.0 -tp 8 {AITER}", "aiter-alignment"),
    ("aiter#3202", HY3, f"mi355x 0.24.0 -tp 8 {AITER} VLLM_ROCM_USE_AITER_MOE=0", None),
    ("vllm#52915", SHARED, "h100 0.35.0 -tp 8", "shared-expert-split"),
    ("vllm#52915", SHARED, "h100 0.28.0 -tp 8 -ep", "shared-expert-split"),
    ("vllm#52915", SHARED, "h100 0.35.0 -tp 4", None),
    ("vllm#48921", STEP, "b300 0.24.0 -tp 8", "nvfp4-gated-alignment"),
    ("vllm#48921", STEP, "b300 0.26.0 -tp 8", "gate-up-padding"),
    ("vllm#48921", STEP, "b300 0.32.0 -tp 8", "nvfp4-gated-alignment"),
    ("vllm#48921", STEP, "b300 0.32.0 -tp 8 -ep", None),
    ("vllm#50196", ONE_GROUP, "h100 0.26.0 -tp 8", "int4-w13-scales"),
    ("vllm#50196", ONE_GROUP, "h100 0.35.0 -tp 8 --moe-backend marlin", "int4-w13-scales"),
    ("vllm#50196", ONE_GROUP, "h100 0.35.0 -tp 4", None),
    ("vllm#17604", config(SMALL[0], 4096, 1536, 128, GPTQ), "a800 0.35.0 -tp 8", None),
    ("vllm-gfx906#22", config(*SMALL, INT4), "h100 0.35.0 -tp 4", "align-shards"),
    ("vllm-gfx906#22", config(*SMALL, INT4), "h100 0.35.0 -tp 2", None),
    ("1Cat-vLLM#553", config(*NEXT, MIXED), f"b200 0.35.0 -tp 8 {MTP}", "fp8-block-split"),
    ("1Cat-vLLM#553", config(*NEXT, MIXED), f"b200 0.35.0 -tp 8 -ep {MTP}", None),
    ("1Cat-vLLM#553", config(*NEXT, MIXED), "b200 0.35.0 -tp 8", None),
]
# fmt: on


def judge(folder, table, line):
    gpu, release, flags = line.split(maxsplit=2)
    (folder / "config.json").write_text(json.dumps(table))
    return check(folder, flags, gpu=gpu, vllm=release, env={})


@pytest.mark.parametrize(("source", "table", "line", "error"), REPORTS, ids=[r[0] for r in REPORTS])
def test_report(tmp_path, source, table, line, error):
    report = judge(tmp_path, table, line)
    errors = {finding.id for finding in report.findings if finding.severity == "error"}
    assert error in errors if error else report.result.verdict is Verdict.CLEAN
    assert not any("not known" in note for note in report.assumptions)


def test_one_group_is_a_warning_where_auto_prefers_humming(tmp_path):
    report = judge(tmp_path, ONE_GROUP, "h100 0.35.0 -tp 8")
    assert report.to_json()["backend"] == "HUMMING"
    assert "needs the plugin: int4-w13-scales" in report.summary
