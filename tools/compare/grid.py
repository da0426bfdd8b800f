"""The models, GPUs, layouts and flags that the preflight is compared on."""

import json
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

from moepad.preflight.inputs.layout import Layout
from moepad.preflight.inputs.quant import BF16, Quant
from moepad.preflight.inputs.serve import Serve
from moepad.preflight.names import Format, Method, listed
from moepad.preflight.rules.priorities import B12X_REQUESTS, FORCE_A16, REQUESTS
from tools import ROOT

FIXTURES = ROOT / "tests/preflight"
VENDORS = {"nvidia": ("b200", "h100", "a100", "l40s", "rtx5090"), "amd": ("mi355x", "mi300x")}
# These take the same way as the GPU that they stand beside, on every other model and format.
TWINS = {"a100": "a10", "rtx5090": "dgxspark"}
# Each model comes as published, and in these formats from quantisations.json ("*" is all).
REQUANTISED = {
    "gpt-oss-120b": "bf16 quark-w4a4 quark-w4a16 quark-w4a8 quark-fp8-static ct-mxfp4",
    "qwen3-235b": "*",
    "gemma-4": "bf16 modelopt-fp8 modelopt-nvfp4-a16 ct-fp8-channel ct-mxfp4 quark-w4a4 fp8-block "
    "auto-round",
    "nemotron-3-nano": "bf16 modelopt-fp8 modelopt-nvfp4-a16 ct-fp8-channel fp8-block",
    "minimax-m3": "modelopt-mxfp8 bf16 quark-w4a4 quark-w4a16 fp8-block modelopt-fp8",
    "deepseek-v3": "ct-int4-g32 bf16 quark-w4a4 modelopt-nvfp4 modelopt-fp8",
    "deepseek-v4": "quark-w4a4",
    "deepseek-v4.1-flash": "",
    "kimi-k3": "bf16 modelopt-nvfp4",
    "llama-4": "modelopt-fp8 ct-fp8-channel",
    "step-3.5": "bf16 fp8-block modelopt-nvfp4 ct-fp8-channel",
}
# Flags for a 16-bit Qwen3.
AT_LOAD = (
    "fp8",
    "fp8_per_tensor",
    "fp8_per_block",
    "fp8_per_channel",
    "mxfp8",
    "mxfp4",
    "nvfp4_per_token",
    "int8_per_channel_weight_only",
)
# Sizes of other published models, which meet the rules at other points.
RESIZED = {"qwen3-235b": ((2560, 640), (2048, 1408))}
USUAL = (
    *(Layout(tp) for tp in (1, 2, 4, 8, 16)),
    Layout(8, expert_parallel=True),
    Layout(dp=8, expert_parallel=True),
)
ALL2ALL = "allgather_reducescatter deepep_high_throughput deepep_low_latency"
NVIDIA_ALL2ALL = "deepep_v2 nixl_ep flashinfer_nvlink_one_sided flashinfer_nvlink_two_sided"
VARIABLES = (
    {"VLLM_USE_DEEP_GEMM": "0"},
    {"VLLM_USE_DEEP_GEMM": "1"},
    {"VLLM_MOE_USE_DEEP_GEMM": "0"},
    {"VLLM_TEST_FORCE_FP8_MARLIN": "1"},
    {"VLLM_ROCM_USE_AITER": "1"},
    {"VLLM_ROCM_USE_AITER_MOE": "0"},
    {"VLLM_ROCM_USE_AITER_MOE": "1"},
)


class Variant(NamedTuple):
    name: str
    config: dict[str, Any]
    published: bool = False
    quantization_config: dict[str, Any] | None = None
    quantization: str = ""
    dtype: str = "auto"


def variants() -> Iterator[Variant]:
    formats = json.loads((FIXTURES / "quantisations.json").read_text())
    for model, names in REQUANTISED.items():
        config = json.loads((FIXTURES / "models" / f"{model}.json").read_text())
        yield Variant(model, config, published=True)
        if model == "gpt-oss-120b":
            yield Variant(f"{model} mxfp8", config, False, {"moe": {"activation": "mxfp8"}})
        for name in formats if names == "*" else names.split():
            other = json.loads(json.dumps(config))
            for table in (other, other.get("text_config", {})):
                table.pop("quantization_config", None)
            other |= {"quantization_config": formats[name]} if formats[name] else {}
            yield Variant(f"{model} {name}", other)
            if (model, name) == ("qwen3-235b", "bf16"):
                yield Variant(f"{model} fp16", other, dtype="float16")
                yield from (
                    Variant(f"{model} {each} at load", other, quantization=each) for each in AT_LOAD
                )
            for hidden, size in RESIZED.get(model, ()):
                sizes = {"hidden_size": hidden, "moe_intermediate_size": size}
                yield Variant(f"{model} {name} {hidden}x{size}", other | sizes)


def serves(variant: Variant, quant: Quant, gpu: str, release: int, draws: int) -> Iterator[Serve]:
    """The usual layouts, each backend, then seeded draws from every flag and variable."""
    amd = gpu in VENDORS["amd"]
    aiter = {"VLLM_ROCM_USE_AITER": "1"} if amd else {}
    plain = Serve(env=aiter, quantization_config=variant.quantization_config or {})
    plain = plain._replace(quantization=variant.quantization, dtype=variant.dtype)
    if variant.published:
        yield from (_on(plain, layout) for layout in USUAL)
    if variant.published and variant.name.startswith("deepseek-v4"):
        yield from (
            _on(plain, layout)._replace(moe_backend="deep_gemm_mega_moe") for layout in USUAL[-3:]
        )
    rng = random.Random(f"{variant.name} {gpu} {release}")
    backends = [name for name, spec in REQUESTS[quant.storage].items() if listed(spec, release)]
    if not backends:  # this release lacks the format
        return
    if variant.published:  # where most is padded
        yield from (_on(plain, Layout(16))._replace(moe_backend=name) for name in backends)
    for name in backends if gpu in ("rtx5090", "dgxspark") else ():  # which alone run B12x
        for env in ({}, {FORCE_A16: "1"}) if name in B12X_REQUESTS else ():
            yield _on(plain, Layout(2, 3))._replace(moe_backend=name, env=env)
    all2all = f"{ALL2ALL} {'mori_high_throughput' if amd else NVIDIA_ALL2ALL}".split()
    # Which methods refuse EPLB has nothing to do with padding, and is not modelled.
    takes_eplb = quant.method is Method.FP8 or quant in (BF16, Quant(Format.NVFP4, Method.MODELOPT))
    takes_eplb = takes_eplb and not (amd and "v4.1" in variant.name)
    for _ in range(draws * (4 if variant.published else 1)):
        dp = rng.choice((1, 1, 2, 8))
        layout = Layout(rng.choice((1, 2, 4, 8, 16)), dp, expert_parallel=rng.random() < 0.45)
        layout = layout._replace(pcp=2 if dp == 1 and rng.random() < 0.15 else 1)
        yield _on(plain, layout)._replace(
            moe_backend=rng.choice(backends) if rng.random() < 0.4 else "auto",
            all2all_backend=rng.choice(all2all) if rng.random() < 0.5 else "auto",
            lora=rng.random() < 0.12,
            eplb=takes_eplb and layout.ep > layout.pcp and rng.random() < 0.15,
            env=(aiter if rng.random() < 0.75 else {})
            | (rng.choice(VARIABLES) if rng.random() < 0.2 else {}),
        )


def _on(serve: Serve, layout: Layout) -> Serve:
    return serve._replace(layout=layout, nodes=-(-layout.gpus // 8))
