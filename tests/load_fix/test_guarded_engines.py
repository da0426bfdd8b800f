"""What the guard lets a whole engine serve."""

import pytest

from moepad.shared.settings import DISABLE

UNEVEN = {"enable_expert_parallel": True, "moe_backend": "flashinfer_cutlass"}
WITHOUT_THE_FIX = {"VLLM_PLUGINS": "moepad_cuda,moepad_rocm"}


@pytest.fixture(scope="module")
def model(engines):
    """Of four experts, and with nothing that stock vLLM refuses on three DP ranks."""
    if engines.real:
        pytest.importorskip("flashinfer")
    return engines.checkpoint("qwen3", mlp_only_layers=[])


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "verdict"), [(1, "clean"), (3, "mended")])
def test_a_sound_layout_and_a_mended_one_serve(engines, model, ranks, verdict):
    served = engines.serve(model, ranks, data_parallel_size=ranks, enforce_eager=True, **UNEVEN)
    assert served.is_right and served.guard["verdict"] == verdict


@pytest.mark.gpu
def test_a_layout_whose_fix_was_left_out_is_refused(engines, model):
    with pytest.raises(RuntimeError, match=r"pad-experts: .*VLLM_PLUGINS leaves out moepad_load"):
        engines.serve(model, 3, env=WITHOUT_THE_FIX, data_parallel_size=3, **UNEVEN)


def test_a_layout_that_does_not_need_the_missing_fix_serves(engines, model):
    served = engines.serve(model, 1, env=WITHOUT_THE_FIX)
    assert served.is_right and served.guard["verdict"] == "clean"


def test_with_consent_the_same_layout_serves_and_is_wrong(engines, model):
    settings = {"data_parallel_size": 3, "enable_flashinfer_autotune": False, **UNEVEN}
    served = engines.serve(model, 3, env={DISABLE: "pad-experts"}, **settings)
    assert (served.guard["verdict"], served.guard["findings"]) == ("broken", ["pad-experts"])
    assert not served.is_right


def test_a_reload_that_needs_a_missing_fix_is_refused(engines):
    model = engines.checkpoint("gpt-oss")
    assert engines.serve(model, 1, env=WITHOUT_THE_FIX).guard["verdict"] == "clean"
    with pytest.raises(RuntimeError, match=r"this reload: BROKEN: .*gpt-oss-reload"):
        env = WITHOUT_THE_FIX | {"VLLM_RELOAD_MODE": "layerwise"}  # the one before 0.36
        engines.serve(model, 1, then="reload", env=env)


def test_dummy_weights_are_reported_until_real_ones_come(engines, model):
    assert engines.guarded("dummy_then_real", model) == [True, False]


def test_each_engine_of_a_process_has_its_own_record(engines, model):
    assert engines.guarded("two_engines", model) == [True, False]


def test_an_engine_whose_new_weights_were_refused_serves_no_more(engines, model):
    with pytest.raises(RuntimeError, match="RefusedError: moepad: these weights"):
        engines.guarded("answer_after_a_refusal", model)


@pytest.mark.parametrize(("ranks", "refused"), [(2, False), (3, True)], ids=["as stock", "spares"])
def test_an_update_in_the_kernels_format_is_refused_where_stocks_would_fit(
    engines, model, ranks, refused
):
    error = engines.guarded("update_in_the_kernels_format", model, ranks, UNEVEN, ranks=ranks)
    assert ("an update in the kernel's format is refused" in error) == refused
