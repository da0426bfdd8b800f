"""prove's whole path, on the cpu lane's stand-ins. docs/check.md says what ran on real kernels."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from moepad.cli import prove as cli
from moepad.harness import lanes
from moepad.harness.process.host import STOCK
from moepad.preflight.inputs.command import read_command
from moepad.prove import run
from moepad.prove.request import make_request
from moepad.prove.results import Contents, Measurement, Proof, Side
from moepad.shared.settings import DISABLE

MODELS = Path(__file__).parents[1] / "preflight/models"
TRTLLM = "--moe-backend flashinfer_trtllm"


def config(name="qwen3-235b", **changes):
    small = {"hidden_size": 512, "num_hidden_layers": 2, "vocab_size": 256}
    if name == "qwen3-235b":
        small |= {"moe_intermediate_size": 352, "num_experts_per_tok": 2}
        small |= {"quantization_config": {"quant_method": "mxfp4"}}
    return json.loads((MODELS / f"{name}.json").read_text()) | small | changes


def only(layers):
    [layer] = layers.values()
    return layer


@pytest.mark.fault("split-352-tp2")
def test_stock_is_wrong_and_the_plugin_right_and_alike_layers_run_once(measure):
    model = (config(), f"-tp 2 {TRTLLM}")
    stock, fixed = (only(*measure(model, env=env)) for env in (STOCK, {}))
    assert (stock.kind, stock.effects) in (("wrong", {}), ("nan", {}))
    assert (fixed.kind, list(fixed.effects)) == ("ok", ["split-quant-group"]), fixed.log
    assert (fixed.format, fixed.reference) == ("MXFP4", "plain")
    assert fixed.kernel.startswith("TrtLlmMxfp4")


@pytest.mark.fault("modular-without-dp")
def test_gpt_oss_under_dp_shows_the_width_fault_on_one_device(measure):
    model = (
        config("gpt-oss-120b", hidden_size=448, intermediate_size=192, layer_types=None),
        f"-dp 2 -ep {TRTLLM}",
    )
    stock, fixed = (only(*measure(model, env=env)) for env in ({DISABLE: "finalize-width"}, {}))
    assert (stock.kind, stock.stage) == ("error", "run")
    assert fixed.kind == "ok", fixed.log


def test_every_layout_is_right_on_one_device(measure):
    layouts = ("", "-tp 4", "-tp 2 -ep", "-dp 2", "-dp 2 -tp 2", "-dp 2 -tp 2 -ep")
    found = measure(
        *((config(moe_intermediate_size=512), f"{flags} {TRTLLM}") for flags in layouts)
    )
    assert [only(layers).log or only(layers).kind for layers in found] == ["ok"] * len(layouts)


@pytest.mark.parametrize("sabotage", ["intermediate 4080", "hidden 496", "output 256"])
def test_one_dropped_group_is_far_beyond_the_widest_limit(measure, sabotage):
    model = (config(moe_intermediate_size=4096), f"-tp 2 {TRTLLM}")
    layer = only(*measure(model, env={"SABOTAGE": sabotage}))
    assert layer.kind == "wrong" and layer.max_error > 0.6, layer


def test_the_shared_expert_is_a_layer_too(measure):
    [layers] = measure(
        (config(moe_intermediate_size=256, shared_expert_intermediate_size=384), f"-tp 2 {TRTLLM}")
    )
    assert [
        (name.rpartition(".")[2], layer.log or layer.kind) for name, layer in layers.items()
    ] == [("experts", "ok"), ("experts (shared)", "ok")]


def test_a_dense_mlp_that_tp_does_not_divide_is_a_layer_too(measure):
    sizes = {"moe_intermediate_size": 384, "intermediate_size": 640, "mlp_only_layers": [0]}
    model = (config(**sizes), f"-tp 3 {TRTLLM}")
    stock, fixed = (measure(model, env=env)[0] for env in ({DISABLE: "pad-dense"}, {}))
    assert stock["model.layers.0.mlp"].kind == "error"
    assert [layer.log or layer.kind for layer in fixed.values()] == ["ok", "ok"]
    assert list(fixed["model.layers.0.mlp"].effects) == ["pad-dense"]


def test_without_the_activation_the_unsharded_layer_is_the_reference(measure):
    sharded, whole = (
        only(layers)
        for layers in measure(
            (config(), f"-tp 2 {TRTLLM}"), (config(), TRTLLM), env={"SABOTAGE": "activation"}
        )
    )
    assert (sharded.kind, sharded.reference) == ("ok", "unsharded")
    assert (whole.kind, whole.exit_code) == ("unknown", 3)


@pytest.mark.parametrize(
    ("sabotage", "words"), [("die", "died (Segmentation fault)"), ("hang", "hung for 10 s")]
)
def test_a_crash_or_a_hang_is_a_result_and_the_next_layer_still_runs(measure, sabotage, words):
    model = (config(shared_expert_intermediate_size=384), TRTLLM)
    routed, shared = measure(model, env={"SABOTAGE": sabotage}, deadline=10)[0].values()
    assert (routed.detail, routed.exit_code, shared.kind) == (words, 1, "ok")


@pytest.mark.parametrize(
    ("name", "flags", "count"),
    [
        ("qwen3-235b", "", 8),
        ("qwen3-235b", "-tp 16", 16),
        ("deepseek-v3", "", 16),
        ("deepseek-v3", "-dp 24 -ep", 64),
        ("kimi-k3", "", 16),
    ],
)
def test_fewer_experts_still_suit_the_routing_and_the_layout(name, flags, count):
    text = json.dumps(make_request(read_command(MODELS / f"{name}.json", flags, {})).config)
    assert f'experts": {count}' in text


@pytest.mark.parametrize("ranks", [3, 5, 6, 7, 8])
@pytest.mark.parametrize(("name", "experts"), [("qwen3-235b", 128), ("deepseek-v3", 256)])
def test_fewer_experts_leave_the_same_rest_over_the_ep_ranks(name, experts, ranks):
    text = make_request(read_command(MODELS / f"{name}.json", f"-dp {ranks} -ep", {})).config
    count = text.get("num_experts") or text["n_routed_experts"]
    assert count < experts and count % ranks == experts % ranks


@pytest.mark.skipif(bool(lanes.list_gpus()), reason="needs a machine without a GPU")
def test_without_a_gpu_it_exits_3_and_uses_no_stand_in(moepad):
    done = moepad("prove", MODELS / "qwen3-235b.json", "-tp", "8", "--json")
    assert (done.returncode, done.stdout) == (3, "")
    assert "needs a GPU" in done.stderr


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ([], "name a model"),
        (["/no/such"], "no such file"),
        ([MODELS / "gemma-4.json", "--tp", "2"], "use -tp"),
        ([MODELS / "gemma-4.json", "--speculative-config", "{"], "JSON object"),
    ],
)
def test_bad_input_exits_2_before_any_gpu_is_sought(moepad, args, cause):
    done = moepad("prove", *args)
    assert done.returncode == 2 and cause in done.stderr


@pytest.mark.parametrize(
    ("stock", "plugin", "code", "words"),
    [
        ("wrong", "ok", 0, "only with the plugin"),
        ("ok", "ok", 0, "Result: right\n"),
        ("ok", "nan", 1, "NOT right"),
        ("ok", "error", 1, "CRASHED"),
        ("ok", "unknown", 3, "cannot tell"),
    ],
)
def test_the_exit_code_follows_the_plugins_side(
    monkeypatch, capsys, tmp_path, stock, plugin, code, words
):
    sides = (Side(Contents(("layer",)), [Measurement(kind, "")]) for kind in (stock, plugin))
    proof = Proof("model", "TP8", "a GPU", {}, *sides, [])
    monkeypatch.setattr(run, "prove", lambda *_: proof)
    assert cli.main(["model", "--junit", str(tmp_path / "junit")]) == code
    assert words in capsys.readouterr().out
    assert ElementTree.parse(tmp_path / "junit").getroot().get("failures") == str(int(code == 1))
    assert cli.main(["model", "--json"]) == code
    data = json.loads(capsys.readouterr().out)
    assert (data["schema"], data["ok"], data["cases"][0]["fixed"]["kind"]) == (1, not code, plugin)
