"""An architecture that is on no list is refused, until `moepad prove` has passed it."""

import re
import shlex
import shutil

import pytest

from moepad.prove.results import WHOLE
from moepad.shared.head_plan import HeadPlan, Mixer
from moepad.shared.padded_heads import KEY, PaddedHeads
from moepad.shared.settings import ALIGN

pytestmark = pytest.mark.gpu
_PLAN = HeadPlan(Mixer.ATTENTION, "", groups=4, heads=8, ranks=3, parts=1, unit=1, slots=2)
PADDED_FOR_TP3 = {KEY: PaddedHeads([_PLAN], {}).as_json()}


def refusal(engines, folder, env, ranks=3, **settings):
    with pytest.raises(RuntimeError, match="RefusedError") as raised:
        engines.serve(folder, ranks, env=env, **settings)
    return str(raised.value).partition("\n")[0]


def command_in(message):
    """Its arguments and its variables."""
    variables, arguments = map(shlex.split, re.search("`(.*)moepad prove (.*?)`", message).groups())
    return arguments, dict(each.split("=", 1) for each in variables)


def test_it_is_refused_then_proved_then_served_right(engines, tmp_path):
    folder, env = engines.checkpoint("phi-3"), {"VLLM_CACHE_ROOT": str(tmp_path)}
    proof = engines.prove_all(*command_in(refusal(engines, folder, env)))
    whole = proof.plugin.by_name()[WHOLE]
    assert (proof.exit_code, proof.admitted) == (0, True), (proof.problem, whole.detail, whole.log)
    assert proof.as_report().cases[-1].verdict == "mended"

    served = engines.serve(folder, 3, env=env)
    assert served.is_right and {"pad-heads", "pad-dense", "pad-vocab"} <= served.effects.keys()
    assert served.guard["verdict"] == "mended"

    others = (
        refusal(engines, folder, env, ranks=5),
        refusal(engines, folder, env | {ALIGN: "fast"}),
        refusal(engines, folder, env, hf_overrides={"rms_norm_eps": 1e-3}),
    )
    assert all("It is padded once this has passed here" in each for each in others)
    assert "does not work with --enable-lora" in refusal(engines, folder, env, enable_lora=True)


def test_a_config_whose_padding_is_not_right_is_not_admitted(engines, tmp_path):
    """OLMoE has a norm over all its heads. The tensors' names come from Transformers here."""
    config = shutil.copy(engines.checkpoint("olmoe") / "model/config.json", tmp_path)
    env = {"VLLM_CACHE_ROOT": str(tmp_path / "cache")}
    proof = engines.prove_all([config, "-tp", "3", "--moe-backend", "triton"], env)
    whole = proof.plugin.by_name()[WHOLE]
    assert (proof.exit_code, proof.admitted, whole.stage) == (1, False, "run"), whole.detail
    assert not list(tmp_path.glob("cache/moepad/*/*"))


@pytest.mark.parametrize("keys", [{}, PADDED_FOR_TP3], ids=["a mark", "padded heads too"])
def test_a_config_that_an_admitted_engine_saved_admits_nothing(engines, tmp_path, keys):
    saved = {"moepad_admitted_by": str(tmp_path), **keys}
    folder, env = engines.checkpoint("phi-3"), {"VLLM_CACHE_ROOT": str(tmp_path)}
    words = "Use the checkpoint's own" if keys else "It is padded once this has passed here"
    assert words in refusal(engines, folder, env, hf_overrides=saved)
