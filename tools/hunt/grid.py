"""The seeded layouts of `make hunt`: every format and backend of a Hopper GPU, at real sizes."""

import copy
import random
from collections.abc import Iterator
from itertools import cycle, islice, product
from typing import Any, NamedTuple

from moepad.harness.encodings import CHECKPOINTS
from moepad.shared.formats import MXFP8
from moepad.shared.plan import DENSE_TILE
from moepad.shared.settings import ALIGN

# The values of --moe-backend, beside `auto`.
BACKENDS = {
    "bf16": "triton flashinfer_cutlass",
    "fp8": "triton marlin humming flashinfer_cutlass",
    "fp8-block": "triton marlin humming deep_gemm flashinfer_cutlass",
    "ct-fp8-block": "triton marlin deep_gemm",
    "ct-fp8-channel": "cutlass triton marlin humming",
    "mxfp8": "marlin humming",
    "mxfp4": "marlin humming triton_unfused",
    "ct-mxfp4": "",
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
# By whether they are gated. Shared experts: Qwen3-Next, GLM-4.5-Air, DeepSeek-V2-Lite, Qwen1.5-MoE
# and GLM-4.6; then Nemotron-3 Nano. Dense MLPs: DeepSeek-V2-Lite, Gemma-4, Qwen3-30B and
# GLM-4.7-Flash; then Nemotron-3 Nano.
MLPS = {
    ("shared", True): ((2048, 512), (4096, 1408), (2048, 2816), (2048, 5632), (5120, 1536)),
    ("shared", False): ((2688, 3712),),
    ("dense", True): ((2048, 10944), (2816, 2112), (2048, 6144), (2048, 10240)),
    ("dense", False): ((2688, 1856),),
}
SHARDS = (1, 2, 3, 4, 6, 8, 8, 12, 16, 16)
# These compile a kernel for every size, so they get fewer draws.
DRAWS, FEWER = 19, {"humming": 1, "emulation": 5, "triton_unfused": 5, "deep_gemm": 6, "auto": 6}
FEWER |= {"flashinfer_cutlass": 10}
UNEVEN = ((3, 1), (1, 5), (2, 3), (1, 7))
"""TP and DP of expert parallelism on 3, 5, 6 and 7 ranks, none of which divides the experts."""
MLP_DRAWS, EXPERTS = 2, 64
WITHOUT_HUMMING = "MOEPAD_HUNT_WITHOUT_HUMMING"
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


class HuntLayout(NamedTuple):
    format: str
    backend: str
    gated: bool
    hidden: int
    intermediate: int
    tp: int
    dp: int = 1
    ep: bool = False
    layer: str = "experts"
    """Or `shared` or `dense`: the MLP of that size, in a model whose experts suit any kernel."""
    fast: bool = False

    @property
    def id(self) -> str:
        layout = (
            f"tp{self.tp}" + (f"-dp{self.dp}" if self.dp > 1 else "") + ("-ep" if self.ep else "")
        )
        sizes = f"{self.hidden}x{self.intermediate}" + ("-ungated" if not self.gated else "")
        sizes += f"-{self.layer}" if self.layer != "experts" else ""
        return f"{self.format}/{self.backend}/{sizes}/{layout}" + ("-fast" if self.fast else "")

    @property
    def env(self) -> dict[str, str]:
        """With DeepGEMM installed, vLLM also has Triton round its FP8 scales as DeepGEMM does."""
        as_installed = self.backend in ("auto", "deep_gemm", "flashinfer_cutlass")
        without = {} if as_installed else {"VLLM_USE_DEEP_GEMM": "0"}
        hidden = {WITHOUT_HUMMING: "1"} if self.as_on_ampere else {}
        return without | hidden | ({ALIGN: "fast"} if self.fast else {})

    @property
    def uneven(self) -> bool:
        return self.ep and EXPERTS % (self.tp * self.dp) != 0

    @property
    def as_on_ampere(self) -> bool:
        """`fast` has nothing to do for integers where Humming comes before Marlin."""
        return self.fast and CHECKPOINTS[self.format].encoding.values == "int"

    @property
    def kernel(self) -> object:
        """Equal for layouts that compile the same code."""
        encoding = CHECKPOINTS[self.format].encoding
        if self.backend == "marlin" or self.as_on_ampere:
            return encoding.values, encoding.bits, encoding.zeros, encoding == MXFP8
        return self.format, self.backend, self.layer, self.fast

    @property
    def flags(self) -> list[str]:
        layout = ["-tp", str(self.tp), "-dp", str(self.dp), *(["-ep"] if self.ep else [])]
        # vLLM lets Triton take GPTQ and AWQ at every size only when asked for its fallback.
        fallback = self.backend == "triton" and self.format.startswith(("gptq", "awq"))
        return [*layout, "--moe-backend", self.backend, *(["-q", "moe_wna16"] if fallback else [])]

    @property
    def config(self) -> dict[str, Any]:
        routed, dense = self.layer == "experts", self.layer == "dense"
        shared = self.intermediate if self.layer == "shared" else 0
        config: dict[str, Any] = {
            "dtype": "bfloat16",
            "vocab_size": 256,
            "max_position_embeddings": 2048,
            "num_hidden_layers": 1 + dense,
            "num_attention_heads": 48,
            "num_key_value_heads": 48,
            "head_dim": 64,
            "hidden_size": self.hidden,
            "moe_intermediate_size": self.intermediate if routed else 256 * self.tp,
            "num_experts_per_tok": 4,
            "norm_topk_prob": True,
        }
        if dense:
            config |= {"intermediate_size": self.intermediate, "mlp_only_layers": [1]}
        if self.gated:
            config |= {
                "architectures": ["Qwen3MoeForCausalLM"],
                "model_type": "qwen3_moe",
                "num_experts": EXPERTS,
                "shared_expert_intermediate_size": shared,
            }
        else:
            config |= {
                "architectures": ["NemotronHForCausalLM"],
                "model_type": "nemotron_h",
                "n_routed_experts": EXPERTS,
            }
            config |= {
                "hybrid_override_pattern": "E" + "-" * dense,
                "mlp_hidden_act": "relu2",
                "n_shared_experts": int(shared > 0),
                "n_group": 1,
                "topk_group": 1,
            }
            config |= {"moe_shared_expert_intermediate_size": shared}
        if quantization := CHECKPOINTS[self.format].quantization_config:
            router = ["model.layers.0.mlp.gate"]
            key = {"fp8": "ignored_layers", "awq": "modules_to_not_convert"}.get(
                quantization["quant_method"], "ignore"
            )
            quantization = quantization if routed else _with_mlps(quantization)
            config["quantization_config"] = quantization | {key: router}
        return config


def _with_mlps(quantization: dict[str, Any]) -> dict[str, Any]:
    """The cases' GPTQ and compressed-tensors checkpoints quantise only the routed experts."""
    quantization = copy.deepcopy(quantization)
    quantization.get("modules_in_block_to_quantize", []).extend(_PROJECTIONS)
    for group in quantization.get("config_groups", {}).values():
        group["targets"] += [f"re:.*{name}" for name in _PROJECTIONS]
    return quantization


# Layouts that a draw would seldom hit.
CHOSEN = (
    HuntLayout("gptq-int4", "marlin", True, 3072, 1024, 8),
    HuntLayout("awq-int4", "triton", True, 2048, 512, 2, 2),
    HuntLayout("awq-int4", "triton", True, 2048, 512, 4, 1, True),
    HuntLayout("awq-int4", "triton", True, 2560, 640, 8),
    HuntLayout("ct-int4-g32", "marlin", True, 2880, 2880, 2),
    HuntLayout("ct-mxfp4", "auto", True, 2816, 704, 2),
    HuntLayout("fp8", "marlin", True, 2880, 2880, 3),
    HuntLayout("mxfp4", "marlin", True, 5120, 2304, 16),
    HuntLayout("nvfp4", "marlin", False, 2688, 1856, 8),
    HuntLayout("awq-int4", "auto", True, 2048, 512, 8),
    HuntLayout("awq-int4-g32", "auto", True, 2880, 512, 16),
    HuntLayout("gptq-int4", "auto", True, 4096, 1536, 8),
    HuntLayout("ct-int4", "auto", True, 4096, 1408, 8),
    HuntLayout("ct-int8-channel", "auto", True, 2816, 704, 16),
    HuntLayout("ct-mxfp4", "auto", False, 2688, 1856, 1),
    HuntLayout("ct-mxfp4", "auto", False, 2688, 1856, 4, 1, True),
    HuntLayout("ct-mxfp4", "auto", False, 1024, 2688, 2),
    HuntLayout("fp8-block", "auto", True, 4096, 1536, 8, 1, True),
    HuntLayout("fp8-block", "auto", True, 2880, 2880, 2, 1, True),
    HuntLayout("fp8-block", "auto", True, 2880, 1536, 2),
    HuntLayout("ct-fp8-block", "auto", True, 2880, 1536, 1),
    HuntLayout("ct-fp8-channel", "humming", True, 2816, 704, 16),
    HuntLayout("fp8-block", "deep_gemm", True, 2880, 1536, 2),
    HuntLayout("fp8-block", "humming", True, 2880, 1536, 2),
    HuntLayout("bf16", "flashinfer_cutlass", False, 2688, 1856, 16),
    HuntLayout("bf16", "flashinfer_cutlass", True, 2688, 1856, 16),
    *(
        HuntLayout(format, "flashinfer_cutlass", True, 2048, 768, 2, 1, True)
        for format in ("bf16", "fp8", "fp8-block")
    ),
    HuntLayout("gptq-int4", "auto", True, 2048, 5632, 8, layer="shared"),
    HuntLayout("ct-int8-channel", "marlin", True, 2816, 2112, 16, layer="dense"),
    *(
        HuntLayout(format, "auto", True, 2816, 2112, 16, layer="dense")
        for format in ("bf16", "fp8", "ct-fp8-channel", "ct-w8a8")
    ),
    HuntLayout("ct-int4-g32", "auto", True, 4096, 10944, 4, layer="dense"),
)
# Where VLLM_MOEPAD_ALIGN=fast acts.
FAST = (
    HuntLayout("gptq-int4", "auto", True, 4096, 1536, 8),
    HuntLayout("gptq-int4", "auto", True, 2048, 512, 8),
    HuntLayout("gptq-int4", "auto", True, 4096, 1408, 4),
    HuntLayout("gptq-int4", "auto", False, 1024, 2688, 2),
    HuntLayout("gptq-int8", "auto", True, 2048, 768, 4),
    HuntLayout("awq-int4", "auto", True, 2048, 768, 4),
    HuntLayout("awq-int4", "auto", True, 2048, 512, 8),
    HuntLayout("awq-int4", "auto", True, 2560, 640, 4),
    HuntLayout("fp8-block", "auto", True, 4096, 1536, 8),
    HuntLayout("fp8-block", "auto", True, 2048, 512, 8),
    HuntLayout("fp8-block", "auto", True, 4096, 1408, 4),
    HuntLayout("ct-fp8-block", "auto", True, 2048, 768, 4),
    # These are for the decode kernel: an empty rank, odd widths, uneven EP and the other formats.
    HuntLayout("fp8-block", "triton", True, 2048, 256, 3),
    HuntLayout("fp8-block", "triton", True, 2048, 512, 3, ep=True),
    HuntLayout("bf16", "triton", True, 2880, 1856, 16),
    HuntLayout("bf16", "triton", True, 2048, 512, 3, ep=True),
    HuntLayout("fp8", "triton", True, 2048, 1408, 8),
    HuntLayout("ct-fp8-channel", "auto", True, 2048, 1408, 4),
)


def _draw(rng: random.Random, format: str, backend: str, layer: str) -> HuntLayout | None:
    gated = rng.random() < 0.8 or format == "mxfp4"  # which vLLM builds only gated
    gated = gated or (format == "ct-mxfp4" and layer != "experts")  # or its experts are refused
    hidden, size = rng.choice(MLPS.get((layer, gated), GATED if gated else UNGATED))
    shards, encoding = rng.choice(SHARDS), CHECKPOINTS[format].encoding
    # No tool writes a checkpoint that ends in part of a group, except in FP8 blocks.
    partial = (
        encoding.group and encoding.rows == 1 and (hidden % encoding.group or size % encoding.group)
    )
    if layer != "experts":  # only where TP leaves a rank part of a tile
        cut = shards > 1 and size % (shards * DENSE_TILE) and not partial
        return (
            HuntLayout(format, backend, gated, hidden, size, shards, layer=layer) if cut else None
        )
    if partial or (size % shards and rng.random() < 0.8):
        return None
    dp = 2 if shards % 2 == 0 and rng.random() < 0.12 else 1
    return HuntLayout(
        format, backend, gated, hidden, size, shards // dp, dp, shards > 1 and rng.random() < 0.06
    )


def _drawn(seed: int, format: str, backend: str, layer: str, count: int) -> Iterator[HuntLayout]:
    name = f"{seed} {format} {backend}" + (f" {layer}" if layer != "experts" else "")
    rng, points = random.Random(name), dict[HuntLayout, None]()
    while len(points) < count:
        if point := _draw(rng, format, backend, layer):
            points[point] = None
    chosen = (p for p in CHOSEN if (p.format, p.backend, p.layer) == (format, backend, layer))
    return iter(points | dict.fromkeys(chosen))


def _uneven() -> Iterator[HuntLayout]:
    """Every kernel gets each of the layouts."""
    formats: dict[str, list[str]] = {"auto": ["bf16", "fp8", "fp8-block"]}
    for format, backends in BACKENDS.items():
        for backend in backends.split():
            formats.setdefault(backend, []).append(format)
    for backend, own in formats.items():
        pairs = list(product(own, UNEVEN))
        if backend in ("humming", "deep_gemm"):  # they compile for each number of experts
            in_turn = zip(cycle(own), cycle(UNEVEN))
            pairs = list(islice(in_turn, max(len(own), len(UNEVEN))))
        for format, (tp, dp) in pairs:
            yield HuntLayout(format, backend, True, 2048, 512, tp, dp, True)


def grid(seed: int = 0) -> Iterator[HuntLayout]:
    yield from (point._replace(fast=True) for point in FAST)
    for format in reversed(BACKENDS):  # the integers first, since they take longest
        yield from _drawn(seed, format, "auto", "experts", FEWER["auto"])
    for format, backends in BACKENDS.items():
        for backend in backends.split():
            yield from _drawn(seed, format, backend, "experts", FEWER.get(backend, DRAWS))
    yield from _uneven()
    for format in BACKENDS:
        # vLLM's `mxfp4` leaves linear layers unquantised.
        for layer in ("shared", "dense") if format != "mxfp4" else ():
            backend = "marlin" if format == "ct-int8-channel" else "auto"  # none other builds it
            yield from _drawn(seed, format, backend, layer, MLP_DRAWS)
