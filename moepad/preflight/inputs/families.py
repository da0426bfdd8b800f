"""What vLLM's model files decide and a config does not say, by `model_type`."""

from typing import NamedTuple

from moepad.preflight.names import Activation, Routing


class Family(NamedTuple):
    name: str
    size_key: str | None = "moe_intermediate_size"
    activation: Activation | None = Activation.SILU
    """None: the config says."""
    routing: Routing | None = None
    """None: the config says."""
    bias: bool = False
    clamps: bool = False
    """The model passes the config's `swiglu_limit` to its experts."""
    sequence_parallel: bool = True
    always_moe: bool = True
    since: int = 0
    """The first release that has the model."""


UNKNOWN = Family("unknown", size_key=None, activation=None, always_moe=False)
GPT_OSS = Family("gpt-oss", "intermediate_size", Activation.SWIGLUOAI, Routing.SOFTMAX, bias=True)
DEEPSEEK_V4 = Family("DeepSeek-V4", routing=Routing.DEEPSEEK_V4, clamps=True)
DEEPSEEK_V41 = DEEPSEEK_V4._replace(name="DeepSeek-V4.1", since=30)
KIMI_K3 = Family("Kimi-K3", activation=None, routing=Routing.GROUPED, since=27)
MINIMAX_M3 = Family(
    "MiniMax-M3",
    "intermediate_size",
    Activation.SWIGLUOAI_UNINTERLEAVE,
    Routing.SIGMOID_BIAS,
    clamps=True,
    sequence_parallel=False,
)

_BY_TYPES = {
    "gpt_oss": GPT_OSS,
    "deepseek_v4 deepseek_v4_text": DEEPSEEK_V4,
    "deepseek_v41 deepseek_v41_text": DEEPSEEK_V41,
    "kimi_k3": KIMI_K3,
    "minimax_m3 minimax_m3_vl minimax_m3_text": MINIMAX_M3,
    "deepseek_v2 deepseek_v3 deepseek_v32 kimi_k2": Family("DeepSeek-V3"),
    "qwen3_moe qwen3_vl_moe qwen3_next qwen3_5_moe qwen3_5_moe_text": Family("Qwen3"),
    "glm4_moe": Family("GLM-4", routing=Routing.GROUPED, sequence_parallel=False),
    "llama4 llama4_text": Family("Llama-4", "intermediate_size", routing=Routing.LLAMA4),
    "mixtral": Family(
        "Mixtral", "intermediate_size", routing=Routing.SOFTMAX, sequence_parallel=False
    ),
    "minimax_m2": Family(
        "MiniMax-M2", "intermediate_size", routing=Routing.SIGMOID_BIAS, sequence_parallel=False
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
