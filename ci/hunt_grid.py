"""The seeded layouts of `make hunt`: every format and backend of a Hopper GPU, at real sizes."""

import random
from collections.abc import Iterator
from typing import Any, NamedTuple

from moepad.matrix.encodings import CHECKPOINTS
from moepad.shared.formats import MXFP8

# The values of --moe-backend.
BACKENDS = {
    "bf16": "triton",
    "fp8": "triton marlin humming",
    "fp8-block": "triton marlin humming",
    "ct-fp8-block": "triton marlin",
    "ct-fp8-channel": "cutlass triton marlin",
    "mxfp8": "marlin humming",
    "mxfp4": "marlin humming triton_unfused",
    "ct-mxfp4": "auto",
    "nvfp4": "marlin humming emulation",
    "ct-nvfp4": "marlin",
    "gptq-int4": "marlin triton humming",
    "gptq-int8": "marlin",
    "awq-int4": "marlin triton",
    "awq-int4-g32": "marlin",
    "ct-int4": "marlin triton",
    "ct-int4-g32": "marlin",
    "ct-int4-asym": "marlin triton",
    "ct-int8": "marlin",
    "ct-int8-channel": "marlin",
    "ct-w8a8": "triton",
}
# Hidden and intermediate: Qwen3-Next, Qwen3.8-Flash, Gemma-4, Qwen3-30B, Qwen3.5-122B,
# DeepSeek-V2-Lite, Qwen3-235B, DeepSeek-V4.1 and gpt-oss; then Nemotron-3 Nano and Super.
GATED = (
    (2048, 512),
    (2560, 640),
    (2816, 704),
    (2048, 768),
    (3072, 1024),
    (2048, 1408),
    (4096, 1536),
    (5120, 2304),
    (2880, 2880),
)
UNGATED = ((2688, 1856), (1024, 2688))
SHARDS = (1, 2, 3, 4, 6, 8, 8, 12, 16, 16)
# These compile a kernel for every size, so they get fewer draws.
DRAWS, FEWER = 19, {"humming": 1, "emulation": 5, "triton_unfused": 5}


class Point(NamedTuple):
    format: str
    backend: str
    gated: bool
    hidden: int
    intermediate: int
    tp: int
    dp: int = 1
    ep: bool = False

    @property
    def id(self) -> str:
        layout = f"tp{self.tp}" + f"-dp{self.dp}" * (self.dp > 1) + "-ep" * self.ep
        sizes = f"{self.hidden}x{self.intermediate}" + "-ungated" * (not self.gated)
        return f"{self.format}/{self.backend}/{sizes}/{layout}"

    @property
    def kernel(self) -> object:
        """Equal for layouts that compile the same code."""
        encoding = CHECKPOINTS[self.format].encoding
        if self.backend in ("marlin", "auto"):
            return encoding.values, encoding.bits, encoding.zeros, encoding == MXFP8
        return self.format, self.backend

    @property
    def flags(self) -> list[str]:
        layout = ["-tp", str(self.tp), "-dp", str(self.dp), *["-ep"] * self.ep]
        # vLLM lets Triton take GPTQ and AWQ at every size only when asked for its fallback.
        fallback = self.backend == "triton" and self.format.startswith(("gptq", "awq"))
        return [*layout, "--moe-backend", self.backend, *["-q", "moe_wna16"] * fallback]

    @property
    def config(self) -> dict[str, Any]:
        config: dict[str, Any] = {
            "dtype": "bfloat16",
            "vocab_size": 256,
            "max_position_embeddings": 2048,
            "num_hidden_layers": 1,
            "num_attention_heads": 48,
            "num_key_value_heads": 48,
            "head_dim": 64,
            "hidden_size": self.hidden,
            "moe_intermediate_size": self.intermediate,
            "num_experts_per_tok": 4,
            "norm_topk_prob": True,
        }
        if self.gated:
            config |= {
                "architectures": ["Qwen3MoeForCausalLM"],
                "model_type": "qwen3_moe",
                "num_experts": 64,
            }
        else:
            config |= {
                "architectures": ["NemotronHForCausalLM"],
                "model_type": "nemotron_h",
                "n_routed_experts": 64,
            }
            config |= {
                "hybrid_override_pattern": "E",
                "mlp_hidden_act": "relu2",
                "n_shared_experts": 0,
                "n_group": 1,
                "topk_group": 1,
            }
            config |= {"moe_shared_expert_intermediate_size": 0}
        if quantization := CHECKPOINTS[self.format].quantization_config:
            router = ["model.layers.0.mlp.gate"]
            key = {"fp8": "ignored_layers", "awq": "modules_to_not_convert"}.get(
                quantization["quant_method"], "ignore"
            )
            config["quantization_config"] = quantization | {key: router}
        return config


# Layouts that a draw would seldom hit.
CHOSEN = (
    Point("gptq-int4", "marlin", True, 3072, 1024, 8),
    Point("awq-int4", "triton", True, 2048, 512, 2, 2),
    Point("awq-int4", "triton", True, 2048, 512, 4, 1, True),
    Point("awq-int4", "triton", True, 2560, 640, 8),
    Point("ct-int4-g32", "marlin", True, 2880, 2880, 2),
    Point("ct-mxfp4", "auto", True, 2816, 704, 2),
    Point("fp8", "marlin", True, 2880, 2880, 3),
    Point("mxfp4", "marlin", True, 5120, 2304, 16),
    Point("nvfp4", "marlin", False, 2688, 1856, 8),
)


def _draw(rng: random.Random, format: str, backend: str) -> Point | None:
    gated = rng.random() < 0.8 or format == "mxfp4"  # which vLLM builds only gated
    hidden, size = rng.choice(GATED if gated else UNGATED)
    shards, encoding = rng.choice(SHARDS), CHECKPOINTS[format].encoding
    # No tool writes a checkpoint that ends in part of a group, except in FP8 blocks.
    partial = (
        encoding.group and encoding.rows == 1 and (hidden % encoding.group or size % encoding.group)
    )
    if partial or (size % shards and rng.random() < 0.8):
        return None
    dp = 2 if shards % 2 == 0 and rng.random() < 0.12 else 1
    return Point(
        format, backend, gated, hidden, size, shards // dp, dp, shards > 1 and rng.random() < 0.06
    )


def grid(seed: int = 0) -> Iterator[Point]:
    for format, backends in BACKENDS.items():
        for backend in backends.split():
            rng, points = random.Random(f"{seed} {format} {backend}"), dict[Point, None]()
            while len(points) < FEWER.get(backend, DRAWS):
                if point := _draw(rng, format, backend):
                    points[point] = None
            yield from points
            yield from (p for p in CHOSEN if p[:2] == (format, backend) and p not in points)
