"""What vLLM's model files decide and a config does not say, by `model_type` or architecture."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from moepad.preflight.names import Activation, Routing
from moepad.shared.formats import MODEL_LOADERS, ModelLoader


class Family(NamedTuple):
    name: str
    size_key: str | None = "moe_intermediate_size"
    activation: Activation | None = Activation.SILU
    """None: the config says."""
    routing: Routing | None = None
    """None: the config says."""
    scoring: str = "softmax"
    """The router's function, where the config is to say and does not."""
    router_bias: bool | str = True
    """Whether a sigmoid router corrects its scores, or the key that says."""
    bias: bool = False
    clamps: bool = False
    """The model passes the config's `swiglu_limit` to its experts."""
    clamps_since: int = 0
    sequence_parallel: bool = True
    sequence_parallel_since: int = 0
    via_transformers: bool = False
    """Whether vLLM serves it through Transformers, from `sequence_parallel_since` on."""
    routing_since: int = 0
    """Before this release it routes in a way that no kernel does."""
    always_moe: bool = True
    since: int = 0
    """The first release that has the model."""
    step_limits: str = ""
    """The key of a limit for each layer. A layer that has one takes the SWIGLUSTEP activation."""
    clamp_limits: str = ""
    """The key of a limit for each layer, which clamps it and leaves its activation alone."""
    loader: ModelLoader = ModelLoader.COMMON
    own_layer: bool = False
    """Its experts have kernels of their own, for which there are no rules."""


UNKNOWN = Family("unknown", size_key=None, activation=None, always_moe=False)
GPT_OSS = Family(
    "gpt-oss",
    "intermediate_size",
    Activation.SWIGLUOAI,
    Routing.SOFTMAX,
    bias=True,
    loader=MODEL_LOADERS["gpt_oss"],
)
DEEPSEEK_V4 = Family(
    "DeepSeek-V4", routing=Routing.DEEPSEEK_V4, clamps=True, sequence_parallel_since=27
)
DEEPSEEK_V41 = DEEPSEEK_V4._replace(name="DeepSeek-V4.1", since=30)
KIMI_K3 = Family("Kimi-K3", activation=None, routing=Routing.GROUPED, since=27)
MINIMAX_M3 = Family(
    "MiniMax-M3",
    "intermediate_size",
    Activation.SWIGLUOAI_UNINTERLEAVE,
    Routing.SIGMOID_BIAS,
    router_bias="use_routing_bias",
    clamps=True,
    sequence_parallel=False,
)

_BY_TYPES = {
    "gpt_oss": GPT_OSS,
    "deepseek_v4 deepseek_v4_text": DEEPSEEK_V4,
    "deepseek_v41 deepseek_v41_text": DEEPSEEK_V41,
    "kimi_k3": KIMI_K3,
    "minimax_m3 minimax_m3_vl minimax_m3_text": MINIMAX_M3,
    "deepseek_v2 deepseek_v3 deepseek_v32 kimi_k2": Family(
        "DeepSeek-V3", router_bias="topk_method"
    ),
    "qwen3_moe qwen3_vl_moe qwen3_next qwen3_5_moe qwen3_5_moe_text": Family("Qwen3"),
    "glm4_moe": Family("GLM-4", routing=Routing.GROUPED, sequence_parallel=False),
    "llama4 llama4_text": Family("Llama-4", "intermediate_size", routing=Routing.LLAMA4),
    "mixtral": Family(
        "Mixtral", "intermediate_size", routing=Routing.SOFTMAX, sequence_parallel=False
    ),
    "minimax_m2": Family(
        "MiniMax-M2",
        "intermediate_size",
        routing=Routing.SIGMOID_BIAS,
        router_bias="use_routing_bias",
        sequence_parallel=False,
    ),
    "nemotron_h": Family("Nemotron-H", activation=None, routing=Routing.GROUPED, always_moe=False),
    "gemma4 gemma4_text": Family(
        "Gemma-4",
        None,
        Activation.GELU_TANH,
        Routing.OTHER,
        sequence_parallel=False,
        always_moe=False,
    ),
}
FAMILIES = {name: family for names, family in _BY_TYPES.items() for name in names.split()}


def _plain(name: str, routing: Routing | None, since: int = 0, **more: Any) -> Family:
    return Family(name, routing=routing, since=since, sequence_parallel=False)._replace(**more)


_QWEN3, _DEEPSEEK_V3 = FAMILIES["qwen3_moe"], FAMILIES["deepseek_v3"]
_SHARES = {"sequence_parallel": True}
_GRANITE = _plain("Granite", Routing.SOFTMAX, size_key="intermediate_size", always_moe=False)


def _via_transformers(name: str, since: int, size_key: str | None, **more: Any) -> Family:
    """Served through Transformers, with sequence parallelism from that release."""
    return Family(name, size_key, sequence_parallel_since=since, via_transformers=True)._replace(
        **more
    )


_STEP = _plain("Step-3.5", None, scoring="sigmoid", step_limits="swiglu_limits")
_BAILING_V3 = _plain("Bailing-V3", Routing.GROUPED, 28, step_limits="expert_swiglu_limit_list")
# By the start of the class name in `architectures`, which is what vLLM itself goes by.
_BY_ARCHITECTURES = {
    "Afmoe": _plain("AFMoE", None, scoring="sigmoid"),
    "AliceAI": _plain("Alice AI", Routing.SIGMOID_BIAS, 33),
    "Arctic": _plain("Arctic", None, own_layer=True),
    "Aria": _plain("Aria", None, own_layer=True),
    "Dbrx": _plain("DBRX", None, own_layer=True),
    "MiniCPMFor": _plain("MiniCPM", None, own_layer=True, always_moe=False),
    "Moondream3": _plain("Moondream-3", None, own_layer=True),
    "AXK1": _DEEPSEEK_V3,
    "Olmoe": _via_transformers("OLMoE", 34, "intermediate_size", routing_since=34),
    "Sarvam": _via_transformers("Sarvam", 35, "moe_intermediate_size", scoring="sigmoid"),
    "BailingMoeFor BailingMoeV2": _plain("Bailing", None),
    "BailingMoeV3 MingV3": _BAILING_V3,
    "Beam": _plain("Beam", None, 33, scoring="sigmoid"),
    "Cohere2Moe": _plain(
        "Cohere-2", None, size_key="intermediate_size", clamps=True, clamps_since=36
    ),
    "DeepseekFor DeepseekV2 DeepseekV3 DeepseekVL DeepseekOCR GlmMoeDsa Dots3Note": _DEEPSEEK_V3,
    "KimiK25 KimiVL MistralLarge3 UnlimitedOCR": _DEEPSEEK_V3,
    "Ernie4_5_Moe": _plain("ERNIE-4.5", Routing.OTHER),
    "Ernie4_5_VLMoe": _plain("ERNIE-4.5-VL", Routing.OTHER),
    "ExaoneMoe ExaoneMoE": _plain("K-EXAONE", Routing.GROUPED, clamp_limits="swiglu_limits"),
    "DeepseekV41": DEEPSEEK_V41,
    "DeepseekV4": DEEPSEEK_V4,
    "Gemma4 DiffusionGemma": FAMILIES["gemma4"],
    "GptOss": GPT_OSS,
    "Llama4": FAMILIES["llama4"],
    "MiniMaxM2": FAMILIES["minimax_m2"],
    "MiniMaxM3": MINIMAX_M3,
    "Mixtral": FAMILIES["mixtral"],
    "NemotronH": FAMILIES["nemotron_h"],
    "Flint": _plain("Flint", None, 33, router_bias=False),
    "Glm4Moe Glm4vMoe": FAMILIES["glm4_moe"],
    "Glm5Next": _plain(
        "GLM-5 Next", Routing.GROUPED, 30, clamps=True, router_bias="topk_method", **_SHARES
    ),
    "GraniteMoeFor": _GRANITE._replace(sequence_parallel=True),
    "GraniteMoe": _GRANITE,
    "HunYuanMoE": _via_transformers("Hunyuan", 33, None, routing=Routing.OTHER),
    "FlexOlmo": _via_transformers("FlexOlmo", 29, "intermediate_size", routing_since=29),
    "Mellum": _plain("Mellum", Routing.SOFTMAX, **_SHARES),
    "MistralLarge4": _plain("Mistral Large 4", Routing.SOFTMAX, 34),
    "HYV3": _plain("Hy3", Routing.GROUPED, size_key=None),
    "HYV4": _plain("Hy4", Routing.GROUPED, 29, size_key=None, clamps=True),
    "Inkling": _plain(
        "Inkling", Routing.OTHER, 26, size_key=None, loader=MODEL_LOADERS["inkling_model"]
    ),
    "InternS1Pro": _plain("Intern-S1-Pro", Routing.OTHER, **_SHARES),
    "InternS2Mobius": _plain("Intern-S2", Routing.SOFTMAX, 28, activation=None, **_SHARES),
    "Jamba": _plain("Jamba", Routing.OTHER, size_key="intermediate_size", always_moe=False),
    "K2Horizon": _plain("K2 Horizon", None, 30, router_bias="moe_gate_bias", **_SHARES),
    "KimiK3": KIMI_K3,
    "KimiLinear": Family(
        "Kimi Linear", activation=None, routing=Routing.GROUPED, sequence_parallel_since=27
    ),
    "Kolibri1": Family("Kolibri", routing=Routing.OTHER, since=33),
    "Laguna": _plain("Laguna", Routing.SIGMOID_BIAS),
    "Lfm2Moe": _plain("LFM2", Routing.GROUPED, router_bias="use_expert_bias"),
    "LongcatFlash": _plain("LongCat", Routing.OTHER, size_key=None),
    "MiMoV2": _plain("MiMo-V2", Routing.GROUPED, **_SHARES),
    "MiniCPM5MoE": _DEEPSEEK_V3._replace(
        name="MiniCPM5", routing=Routing.GROUPED, router_bias=True, since=35
    ),
    "MuseSpark": _plain("Muse Spark", Routing.SIGMOID_BIAS, 33, own_layer=True),
    "Nemotron4": _plain(
        "Nemotron-4", Routing.OTHER, 35, activation=Activation.RELU2, own_layer=True
    ),
    "PanguProMoE PanguUltraMoE": _plain(
        "Pangu", Routing.GROUPED, router_bias="router_enable_expert_bias", **_SHARES
    ),
    "Param2MoE": _via_transformers("Param-2", 36, "moe_intermediate_size", scoring="sigmoid"),
    "PhiMoE": _plain("Phi-MoE", Routing.OTHER, size_key="intermediate_size"),
    "Qwen2Moe": _via_transformers("Qwen2", 35, "moe_intermediate_size"),
    "Qwen3Moe Qwen3Next Qwen3VLMoe Qwen3OmniMoe Qwen3_5Moe InternS2Preview": _QWEN3,
    "Qwen4Exp Qwen4Moe": _QWEN3._replace(name="Qwen3.8-Next", since=29),
    "Step3Text Step3VL": _plain("Step-3", Routing.SOFTMAX),
    "Step3p5 Step3p7": _STEP,
    "Step5": _STEP._replace(name="Step-5", since=33),
    "Zaya": _plain("ZAYA", Routing.OTHER, 34, **_SHARES),
}
ARCHITECTURES = {
    start: family for starts, family in _BY_ARCHITECTURES.items() for start in starts.split()
}
# For a config that has lost its `architectures`.
FAMILIES |= {
    model_type: ARCHITECTURES[start]
    for model_type, start in (
        ("step3p5", "Step3p5"),
        ("step3p7", "Step3p7"),
        ("hy_v3", "HYV3"),
        ("qwen4_exp", "Qwen4Exp"),
    )
}


def family_of(model_types: Iterable[str], architectures: Iterable[object]) -> Family:
    by_type = (FAMILIES[name] for name in model_types if name in FAMILIES)
    by_class = (
        family
        for name in architectures
        for start, family in ARCHITECTURES.items()
        if str(name).startswith(start)
    )
    return next(by_type, None) or next(by_class, UNKNOWN)
