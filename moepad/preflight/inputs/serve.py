"""What an operator's flags and variables ask of vLLM."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from moepad.preflight.inputs.fields import whole
from moepad.preflight.inputs.files import Json
from moepad.preflight.inputs.flags import as_object
from moepad.preflight.inputs.layout import Layout
from moepad.preflight.names import Request
from moepad.preflight.text import describe
from moepad.shared.errors import BadInputError

MOST_GPUS = 4096
AXES = ("tensor", "data", "pipeline", "prefill-context")
_NO_COMPILER = re.compile(r"""["']mode["']\s*:\s*["']?(0|none)\b""")


class Serve(NamedTuple):
    layout: Layout = Layout()
    moe_backend: str = Request.AUTO
    """A `Request`, unless it is one that is not modelled."""
    all2all_backend: str = "auto"
    nodes: int = 1
    lora: bool = False
    eplb: bool = False
    redundant_experts: int = 0
    linear_placement: bool = True
    dtype: str = "auto"
    quantization: str = ""
    quantization_config: Mapping[str, object] = {}
    env: Mapping[str, str] = {}
    draft: str = ""
    """The method of speculative decoding, if there is any."""
    draft_backend: str = ""
    draft_load_format: str = ""
    other_flags: Mapping[str, object] = {}
    """Those that have no bearing on the routed experts, by long name."""

    @property
    def draft_is_a_model(self) -> bool:
        return bool(self.draft) and not self.draft.startswith(("ngram", "suffix"))

    def switch(self, name: str) -> bool | None:
        """One of vLLM's on-or-off variables; None if it is unset."""
        return self.env[name].lower() in ("1", "true") if name in self.env else None

    def is_on(self, flag: str) -> bool:
        """One of the `other_flags` that take no value."""
        given = str(self.other_flags.get(flag, False)).lower() != "false"
        return given and f"no-{flag}" not in self.other_flags

    @property
    def why_not_compiled(self) -> str:
        """The flag or variable that turns torch.compile off. Empty if none does."""
        flags = {name: str(value).lower() for name, value in self.other_flags.items()}
        settings = flags.get("compilation-config", "") + flags.get("-cc", "")
        found = {
            "--enforce-eager": self.is_on("enforce-eager"),
            "-O0": "-O0" in flags or "0" in (flags.get("-O"), flags.get("optimization-level")),
            "--compilation-config": _NO_COMPILER.search(settings),
            "VLLM_USE_BREAKABLE_CUDAGRAPH=1": self.switch("VLLM_USE_BREAKABLE_CUDAGRAPH"),
        }
        return next((name for name, off in found.items() if off), "")


def read_serve(flags: Json, env: Mapping[str, str]) -> Serve:
    tp, dp, pp, pcp = (_count(flags, f"{axis}-parallel-size") for axis in AXES)
    if dp == 1:
        dp = _count(dict(env), "VLLM_DP_SIZE", "")
    layout = Layout(tp, dp, pp, pcp, flags.get("enable-expert-parallel", False))
    if layout.gpus > MOST_GPUS:
        raise BadInputError(f"{layout.name} takes {layout.gpus} GPUs; the most is {MOST_GPUS}")
    kernel = as_object("kernel-config", flags.get("kernel-config"))
    eplb = as_object("eplb-config", flags.get("eplb-config"))
    backend = text_flag(flags, "moe-backend") or text_flag(kernel, "moe_backend") or "auto"
    draft = as_object("speculative-config", flags.get("speculative-config"))
    draft_load = as_object("speculative-config", draft.get("draft_load_config"))
    method = text_flag(draft, "method") or text_flag(flags, "spec-method")
    return Serve(
        draft=method or ("draft_model" if draft.get("model") else ("mtp" if draft else "")),
        draft_backend=text_flag(draft, "moe_backend").lower().replace("-", "_"),
        draft_load_format=text_flag(draft_load, "load_format"),
        layout=layout,
        moe_backend=backend.lower().replace("-", "_"),
        all2all_backend=text_flag(flags, "all2all-backend") or "auto",
        nodes=_count(flags, "nnodes"),
        lora=flags.get("enable-lora", False),
        eplb=flags.get("enable-eplb", False),
        redundant_experts=whole(eplb.get("num_redundant_experts", 0), "num_redundant_experts", 0),
        linear_placement=text_flag(flags, "expert-placement-strategy") in ("", "linear"),
        dtype=text_flag(flags, "dtype") or "auto",
        quantization=text_flag(flags, "quantization").lower(),
        quantization_config=as_object("quantization-config", flags.get("quantization-config")),
        env={name: value for name, value in env.items() if name.startswith("VLLM_")},
    )


def text_flag(flags: Json, name: str) -> str:
    value = flags.get(name)
    if isinstance(value, dict | list):
        raise BadInputError(f"--{name} must be a word, not {describe(value)}")
    return "" if value is None else str(value)


def _count(flags: Json, name: str, dashes: str = "--") -> int:
    value = flags.get(name, 1)
    text = "" if isinstance(value, dict | list) else str(value).strip()
    if not (text.isascii() and text.isdigit() and len(text) < 9 and int(text) > 0):
        raise BadInputError(
            f"{dashes}{name} must be a positive whole number, not {describe(value)}"
        )
    return int(text)
