"""prove on real kernels. These need an NVIDIA GPU, and run with `make test` there."""

import json
from pathlib import Path

import pytest

from moepad.harness.encodings import CHECKPOINTS
from moepad.harness.process.host import STOCK
from moepad.prove.results import WHOLE

pytestmark = pytest.mark.gpu
MODELS = Path(__file__).parents[1] / "preflight/models"
BACKENDS = {
    "bf16": "triton",
    "fp8": "triton",
    "fp8-block": "triton",
    "ct-fp8-channel": "triton",
    "ct-w8a8": "triton",
}
# The emulation rounds activations to FP4, which is the case with the most noise.
BACKENDS |= {"nvfp4": "emulation", "mxfp8": "marlin", "mxfp4": "marlin"}
BACKENDS |= dict.fromkeys(("gptq-int4", "awq-int4", "ct-int8"), "marlin")


@pytest.fixture(autouse=True)
def _needs_a_gpu(lane_host):
    if lane_host.lane.vendor != "nvidia":
        pytest.skip("needs an NVIDIA GPU")


def qwen(format, **changes):
    config = json.loads((MODELS / "qwen3-235b.json").read_text())
    quantization = CHECKPOINTS[format].quantization_config
    if quantization:
        skipped = {"fp8": "ignored_layers", "awq": "modules_to_not_convert"}
        key = skipped.get(quantization["quant_method"], "ignore")
        layers = range(changes.get("num_hidden_layers", 1))
        quantization = quantization | {key: [f"model.layers.{n}.mlp.gate" for n in layers]}
    return config | {"num_hidden_layers": 1, "quantization_config": quantization} | changes


@pytest.mark.parametrize(
    ("sabotage", "kind"), [("", "ok"), ("intermediate 8176", "wrong"), ("hidden 48", "wrong")]
)
def test_sixteen_dropped_columns_of_8192_show_in_every_format(measure, lane_host, sabotage, kind):
    models = [
        (
            qwen(format, moe_intermediate_size=8192, hidden_size=2048),
            f"-tp 2 --moe-backend {backend}",
        )
        for format, backend in BACKENDS.items()
    ]
    found = measure(*models, env={"SABOTAGE": sabotage}, host=lane_host, deadline=600)
    kinds = [layer.log or layer.kind for layers in found for layer in layers.values()]
    assert dict(zip(BACKENDS, kinds, strict=True)) == dict.fromkeys(BACKENDS, kind)


def test_a_shared_expert_and_a_draft_whose_blocks_tp_cuts(measure, lane_host):
    config = json.loads((MODELS / "deepseek-v3.json").read_text())
    config |= {"hidden_size": 2048, "moe_intermediate_size": 640, "num_hidden_layers": 4}
    config |= {"num_nextn_predict_layers": 1}
    draft = """--speculative-config '{"method": "mtp", "num_speculative_tokens": 1}'"""
    model = (config, f"-tp 8 --moe-backend triton {draft}")
    stock, fixed = (measure(model, env=env, host=lane_host)[0] for env in (STOCK, {}))
    assert [(n.startswith("draft"), n.endswith("(shared)")) for n in fixed] == [
        (False, False),
        (False, True),
        (False, False),  # the dense MLP, whose blocks stay whole
        (True, False),
        (True, True),
    ]
    assert all("divisible" in layer.detail for name, layer in stock.items() if "experts" in name)
    assert [layer.log or layer.kind for layer in fixed.values()] == ["ok"] * 5


def test_padded_layers_that_are_quantised_at_load(measure, lane_host):
    config = qwen("bf16", hidden_size=2048, moe_intermediate_size=352)
    schemes = ("fp8_per_block", "mxfp4 --moe-backend marlin", "mxfp8 --moe-backend marlin")
    found = measure(
        *((config, f"-tp 2 -q {each}") for each in schemes), host=lane_host, deadline=600
    )
    assert [layer.log or layer.kind for layers in found for layer in layers.values()] == ["ok"] * 3


@pytest.mark.parametrize("format", ["fp8-block", "awq-int4"])
def test_the_command_proves_a_whole_model_from_its_config_alone(moepad, format, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(qwen(format, num_hidden_layers=94)))
    done = moepad("prove", tmp_path, "-tp", "3", "--attention-backend", "TRITON_ATTN", "--json")
    cases = {case["id"]: case for case in json.loads(done.stdout)["cases"]}
    assert (done.returncode, cases[WHOLE]["verdict"]) == (0, "mended"), cases[WHOLE]["fixed"]
    print(f"{format}: {cases[WHOLE]['fixed']['detail']}, in {cases[WHOLE]['seconds']} s")
