"""Whole engines with --enable-lora, whose weights are scrambled and then reloaded."""

import pytest

from moepad.shared.settings import DISABLE

pytestmark = pytest.mark.fault("lora-experts-reload")
LORA = {"enable_lora": True, "max_lora_rank": 8}


@pytest.mark.parametrize("disabled", ["", "lora-reload"], ids=["on", "off"])
def test_a_reload_restores_the_experts(engines, disabled):
    served = engines.serve(
        engines.checkpoint("qwen3"), 1, then="reload", env={DISABLE: disabled}, **LORA
    )
    assert served.is_right == ("lora-reload" in served.effects) == (not disabled)


@pytest.mark.parametrize("name", ["deepseek-v3", "gpt-oss"])
def test_with_padded_heads(engines, name):
    served = engines.serve(engines.checkpoint(name), 3, then="reload", **LORA)
    assert served.is_right and {"lora-reload", "pad-heads"} <= served.effects.keys()


def test_an_adapter_acts_after_a_trainer_has_sent_weights_under_the_wrappers_names(
    engines, tmp_path
):
    folder = engines.checkpoint("qwen3")
    merged = engines.with_adapter(folder, tmp_path, "_proj")
    then = ("trainer's reload", merged / "adapter")
    assert engines.serve(merged, 3, folder / "model", then, **LORA).is_right
