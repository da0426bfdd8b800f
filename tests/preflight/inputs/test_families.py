"""The families against the installed vLLM's own model files, which are parsed and not imported."""

import ast
import re
from importlib.util import find_spec
from pathlib import Path

from moepad.preflight.inputs.families import UNKNOWN, family_of

VLLM = Path(find_spec("vllm").origin).parent
DRAFTS = re.compile(r"MTP|Eagle|Draft|DSpark|DFlash|DFly|Embedded|Transformers")


def moe_architectures():
    """Each with the keywords of every MoE layer that its file or folder builds."""
    registry = (VLLM / "model_executor/models/registry.py").read_text()
    for name, module in re.findall(r'"(\w+)": \(\s*"([\w.]+)",', registry):
        own = module.removeprefix("vllm.") if "." in module else f"model_executor.models.{module}"
        path = VLLM / own.replace(".", "/")
        files = (
            path.rglob("*.py") if path.is_dir() else filter(Path.exists, [path.with_suffix(".py")])
        )
        texts = (
            text for file in files if re.search(r"FusedMoE(Factory)?\(", text := file.read_text())
        )
        calls = [
            {each.arg: each.value for each in node.keywords}
            for text in (() if DRAFTS.search(name) or module == "transformers" else texts)
            for node in ast.walk(ast.parse(text))
            if isinstance(node, ast.Call) and getattr(node.func, "id", "").startswith("FusedMoE")
        ]
        if calls := [call for call in calls if "num_experts" in call]:
            yield name, calls


def test_every_moe_architecture_has_a_family_with_its_activation_and_bias():
    found, wrong = dict(moe_architectures()), {}
    assert len(found) > 30
    for name, calls in found.items():
        family = family_of([], [name])
        for call in () if family.own_layer else calls:
            activation = call.get("activation", ast.Constant("silu"))
            if isinstance(activation, ast.Constant):
                fits = family.activation == activation.value
            else:  # the config says, or a layer's limit does
                fits = family.activation is None or family.step_limits
            if family is UNKNOWN or not fits or family.bias != ("has_bias" in call):
                wrong[name] = (family.name, ast.unparse(activation))
    assert wrong == {}
