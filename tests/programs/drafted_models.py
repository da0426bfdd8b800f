"""Which small model is the target of each kind of draft."""

MTP = {
    "DeepSeekMTPModel": "deepseek-v3",
    "DeepseekV32MTPModel": "glm-5",
    "Glm5NextMTPModel": "glm-5.3",
    "Glm4MoeMTPModel": "glm-4.5",
    "Glm4MoeLiteMTPModel": "glm-4.7-flash",
    "Qwen3NextMTP": "qwen3-next",
    "Qwen3_5MoeMTP": "qwen3.5",
    "Qwen3_5MTP": "qwen3.5-dense",
    "NemotronHMTPModel": "nemotron-h",
    "Gemma4MTPModel": "gemma-4",
    "MiniMaxM3MTP": "minimax-m3",
    "Step3p5MTP": "step-3.7",  # vLLM 0.32 cannot build Step-3.5's, at any TP size
    "MiMoV2MTPModel": "mimo-v2",
    "MiMoV2OmniMTPModel": "mimo-v2.5-omni",
    "Qwen4ExpMTP": "qwen3.8-flash-next",
}
"""By the draft's architecture, its small target."""
IN_THE_CHECKPOINT = {
    "DeepSeekV4MTPModel": ("mtp", "deepseek-v4"),
    "DSparkDraftModel": ("dspark", "deepseek-v4-dspark"),
    "DSparkV41DraftModel": ("dspark", "deepseek-v4.1"),
}
"""By the draft's architecture: its method, and the small model that has it already."""
EAGLE = {
    "EagleLlamaForCausalLM": ("eagle", "qwen3", "llama"),
    "EagleLlama4ForCausalLM": ("eagle", "llama-4", "llama-4-text"),
    "Eagle3LlamaForCausalLM": ("eagle3", "gpt-oss", "llama"),
    "Eagle3Qwen3ForCausalLM": ("eagle3", "minimax-m2", "qwen3-dense"),
    "Eagle3DeepseekV2ForCausalLM": ("eagle3", "deepseek-v3", "deepseek-v3"),
}
BLOCKWISE = {
    "Qwen3DSparkModel": ("dspark", "glm-5", "qwen3-dense"),
    "DFlashDraftModel": ("dflash", "qwen3", "qwen3-dense"),
}
"""Both by the draft's architecture: its method, its target, and the model whose layers it has."""
WITH_THEIR_OWN = {*MTP.values(), *(name for _, name in IN_THE_CHECKPOINT.values())}
"""The small models that are proved together with their own draft."""
