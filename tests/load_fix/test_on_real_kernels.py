"""Whole engines in CUDA graphs, whose ranks share one NVIDIA GPU."""

from importlib.util import find_spec

import pytest

from moepad.harness.process.groups import Group
from moepad.shared.settings import ALIGN, DISABLE, GUARD

pytestmark = pytest.mark.gpu


@pytest.fixture
def gpu_engines(engines):
    if not engines.real:
        pytest.skip("needs real kernels")
    return engines


@pytest.mark.parametrize("ranks", [3, 4])
@pytest.mark.parametrize("quant", ["gptq-int4", "awq-int4", "ct-int4", "fp8-block"])
def test_every_linear_layer_quantised(gpu_engines, quant, ranks):
    """At TP4 the heads divide, but groups of the dense MLP and of the shared expert are cut."""
    served = gpu_engines.serve(gpu_engines.checkpoint("glm-4.5", quant), ranks)
    assert served.is_right and "pad-dense" in served.effects
    assert ("pad-heads" in served.effects) == (ranks == 3)
    assert served.guard["verdict"] == "mended"


@pytest.mark.parametrize(
    ("name", "quant", "ranks"),
    [
        ("deepseek-v3", "fp8-block", 3),
        ("qwen3-next", "fp8-block", 3),
        ("qwen3.5", "awq-int4", 3),
        ("qwen3", "fp8", 3),
        ("qwen3", "ct-fp8-channel", 3),
        ("qwen3", "nvfp4", 3),
        ("qwen3", "ct-mxfp4", 3),
        ("qwen3", "ct-int8-channel", 3),
        ("qwen2", "gptq-int4", 4),  # a head of 64 on each rank, which cuts o_proj's groups
    ],
)
def test_other_heads_and_formats(gpu_engines, name, quant, ranks):
    served = gpu_engines.serve(gpu_engines.checkpoint(name, quant), ranks)
    assert served.is_right and "pad-heads" in served.effects


@pytest.mark.parametrize("quant", ["gptq-int4", "awq-int4", "ct-int4", "nvfp4", "ct-mxfp4", "fp8"])
def test_the_proof_seeds_a_format_from_its_headers(gpu_engines, quant):
    """vLLM cannot load Qwen3-MoE's dense layers in GPTQ, even at TP1."""
    name = "glm-4.5" if quant == "gptq-int4" else "qwen3"
    model = gpu_engines.checkpoint(name, quant) / "model"
    assert "pad-heads" in gpu_engines.passed(model).effects


def test_torch_compile_takes_the_padded_layers(engines, compiled):
    assert engines.serve(engines.checkpoint("glm-4.5"), 3, **compiled).is_right


@pytest.mark.skipif(not find_spec("flashinfer"), reason="needs FlashInfer")
@pytest.mark.parametrize(
    ("dp", "plugin", "eager"),
    [(1, True, False), (3, True, False), (3, True, True), (3, False, True)],
    ids=["TP3", "DP3-graphs", "DP3-eager", "DP3-eager-stock"],
)
def test_block_fp8_on_flashinfer_with_uneven_shares(gpu_engines, dp, plugin, eager):
    """Four experts on three ranks. vLLM picks the kernel itself, as in the official image."""
    folder = gpu_engines.checkpoint("qwen3", "fp8-block", mlp_only_layers=[])
    settings = {"data_parallel_size": dp, "enable_expert_parallel": True, "enforce_eager": eager}
    # Stock's short ranks take the layer for one of 3 experts. FlashInfer's autotuner would then
    # draw for ever, to give each token 4 different ones.
    settings["enable_flashinfer_autotune"] = plugin
    served = gpu_engines.serve(folder, 3, env={} if plugin else {DISABLE: "all"}, **settings)
    assert served.is_right == plugin
    assert not plugin or "FLASHINFER_CUTLASS" in served.effects["pad-experts"][0]


@pytest.mark.parametrize("method", ["mtp", "eagle3"])
def test_a_quantised_moe_with_a_draft(gpu_engines, compiled, method, tmp_path):
    """Graphs hide the draft's logits. So those are compared eagerly, and its acceptance here."""
    speculative = {"method": method, "num_speculative_tokens": 2}
    if method == "mtp":  # of one layer, whose draft is usually right
        one_layer = {"num_hidden_layers": 1, "first_k_dense_replace": 0}
        folder = gpu_engines.checkpoint("glm-4.5", "fp8-block", **one_layer)
        model = gpu_engines.with_mtp(folder, tmp_path / "model")
    else:
        folder = gpu_engines.checkpoint("qwen3", "fp8-block", num_hidden_layers=3)
        draft = gpu_engines.eagle(gpu_engines.checkpoint("llama"), tmp_path / "draft", method)
        model, speculative["model"] = folder / "model", str(draft)
    assert gpu_engines.serve(folder, 3, model, speculative_config=speculative, **compiled).is_right
    one = gpu_engines.draft(model, 1, speculative, enforce_eager=True)
    eager = gpu_engines.draft(model, 3, speculative, enforce_eager=True)
    print(f"{method}: the draft at TP3 is up to {eager.distance_from(one, steps=1):.4f} from TP1")
    assert eager.distance_from(one, steps=1) < 0.8
    in_graphs = gpu_engines.draft(model, 3, speculative, **compiled)
    print(f"{method}: accepted {in_graphs.acceptance:.2f} in graphs, {one.acceptance:.2f} at TP1")
    assert in_graphs.acceptance == pytest.approx(one.acceptance, abs=0.2)


def test_a_quantised_moe_with_an_adapter(gpu_engines, compiled, tmp_path):
    folder = gpu_engines.checkpoint("qwen3", "fp8-block")
    merged = gpu_engines.with_adapter(folder, tmp_path / "fp8", "_proj|embed_tokens|lm_head")
    lora = {"enable_lora": True, "max_lora_rank": 8, **compiled}
    for ranks in (1, 3):
        served = gpu_engines.serve(merged, ranks, folder / "model", merged / "adapter", **lora)
        assert served.is_right and ("pad-heads" in served.effects) == (ranks == 3)


def test_sleep_and_wake(gpu_engines):
    folder = gpu_engines.checkpoint("qwen3-next")
    served = gpu_engines.serve(folder, 3, then="sleep", enable_sleep_mode=True)
    assert served.is_right and "pad-heads" in served.effects


def test_a_prefix_comes_back_from_the_host(gpu_engines):
    """Its scheduler waits to hear from every rank, so here they share one scheduler."""
    model = gpu_engines.checkpoint("qwen3", max_position_embeddings=2048) / "model"
    settings = {"distributed_executor_backend": "mp", "worker_cls": "one_gpu_worker.Worker"}
    settings |= {"tensor_parallel_size": 3, "disable_custom_all_reduce": True}
    settings |= {"kv_offloading_size": 0.5, "enforce_eager": True}
    (_, computed), (cached, got) = gpu_engines.use("twice", model, 1, **settings)
    assert cached > 0 and got == pytest.approx(computed, abs=0.3)


def test_a_rank_of_zero_heads_stays_finite_in_fp8(gpu_engines):
    folder = gpu_engines.checkpoint("qwen3")
    assert gpu_engines.serve(folder, 3, quantization="fp8", kv_cache_dtype="fp8").is_right


@pytest.mark.parametrize("quant", ["gptq-int4", "fp8-block"])
def test_fast_where_each_rank_has_half_a_group(gpu_engines, quant):
    if quant == "gptq-int4" and find_spec("humming"):
        pytest.skip("Humming needs no help")
    served = gpu_engines.serve(gpu_engines.checkpoint("glm-4.5", quant), 4, env={ALIGN: "fast"})
    assert served.is_right and any("=fast" in line for line in served.effects["align-shards"])
    assert served.guard["verdict"] == "mended"


def test_tritons_other_tiles_give_the_same_output_at_every_batch_size(gpu_engines):
    [result] = gpu_engines.host.run(Group("rank_fast:distances", (gpu_engines.host.lane,)))
    assert not result.error, result.log
    means, worst = zip(*result.value, strict=True)
    # Scales multiplied in another order can round an activation to the next FP8 value.
    assert len(means) == 20 and max(means) < 1e-3 and max(worst) < 0.06, result.value


def test_the_guard_admits_an_unlisted_model_as_the_server_starts(gpu_engines, tmp_path):
    env = {GUARD: "prove", "VLLM_CACHE_ROOT": str(tmp_path)}
    served = gpu_engines.serve(gpu_engines.checkpoint("phi-3"), 3, env=env)
    assert served.is_right and "pad-heads" in served.effects
    assert len([*tmp_path.glob("moepad/admitted-Phi3ForCausalLM/*")]) == 1
