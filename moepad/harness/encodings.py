"""The checkpoint formats of the cases, and the `quantization_config` that announces each."""

from typing import Any, NamedTuple

from moepad.shared.formats import (
    FLOAT,
    FP8_BLOCK,
    FP8_TENSOR,
    MXFP4,
    MXFP8,
    NVFP4,
    Encoding,
    Packing,
)


class Checkpoint(NamedTuple):
    encoding: Encoding
    quantization_config: dict[str, Any] | None


def _compressed(
    encoding: Encoding, format: str, weights: dict[str, Any], inputs: dict[str, Any] | None = None
) -> Checkpoint:
    """Only the routed experts are quantised."""
    base = {"type": "int" if encoding.values == "int" else "float", "symmetric": True}
    group = {
        "targets": [r"re:.*\.experts\..*"],
        "weights": base | weights,
        "input_activations": inputs and base | inputs,
    }
    config = {"quant_method": "compressed-tensors", "format": format, "ignore": []}
    return Checkpoint(encoding, config | {"config_groups": {"group_0": group}})


def _integers(packing: Packing, bits: int, group: int, zeros: bool = False) -> Checkpoint:
    encoding = Encoding("int", group, bits=bits, zeros=zeros, packing=packing)
    if packing == "compressed-tensors":
        scales = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
        return _compressed(
            encoding, "pack-quantized", {"num_bits": bits, "symmetric": not zeros, **scales}
        )
    config = {"quant_method": packing, "bits": bits, "group_size": group or -1}
    if packing == "awq":
        return Checkpoint(encoding, config | {"zero_point": zeros, "version": "gemm"})
    modules = {"modules_in_block_to_quantize": ["experts"]}
    return Checkpoint(encoding, config | modules | {"sym": not zeros, "desc_act": False})


def _modelopt(encoding: Encoding, algorithm: str, **more: int) -> Checkpoint:
    return Checkpoint(
        encoding, {"quant_method": "modelopt", "quant_algo": algorithm, **more, "ignore": []}
    )


def _fp8(encoding: Encoding, activations: str, **more: list[int]) -> Checkpoint:
    return Checkpoint(encoding, {"quant_method": "fp8", "activation_scheme": activations, **more})


_QUARK_FP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
_QUARK_W4A4 = {
    "quant_method": "quark",
    "export": {"kv_cache_group": [], "pack_method": "reorder"},
    "exclude": [],
    "layer_quant_config": {},
    "layer_type_quant_config": {},
    "global_quant_config": {
        "weight": {**_QUARK_FP4, "is_dynamic": False},
        "input_tensors": {**_QUARK_FP4, "is_dynamic": True},
    },
}
_QUARK_UINT4 = {"dtype": "uint4", "qscheme": "per_group", "group_size": 128, "symmetric": False}
_QUARK_INT4 = _QUARK_W4A4 | {
    "global_quant_config": {"weight": {**_QUARK_UINT4, "is_dynamic": False}, "input_tensors": None}
}
_CHANNEL = {"num_bits": 8, "strategy": "channel"}
_TOKEN = {"num_bits": 8, "strategy": "token", "dynamic": True}
_GROUPS_OF_32 = {"strategy": "group", "group_size": 32}
_BLOCKS = {"num_bits": 8, "strategy": "block", "block_structure": [128, 128]}
_BLOCK_INPUTS = {"num_bits": 8, "strategy": "group", "group_size": 128, "dynamic": True}

CHECKPOINTS = {
    "bf16": Checkpoint(FLOAT, None),
    "fp8": _fp8(FP8_TENSOR, "static"),
    "fp8-block": _fp8(FP8_BLOCK, "dynamic", weight_block_size=[128, 128]),
    "ct-fp8-block": _compressed(FP8_BLOCK, "float-quantized", _BLOCKS, _BLOCK_INPUTS),
    "ct-fp8-channel": _compressed(Encoding("fp8"), "float-quantized", _CHANNEL, _TOKEN),
    "mxfp8": _modelopt(MXFP8, "MXFP8", group_size=32),
    "gpt-oss": Checkpoint(MXFP4, {"quant_method": "mxfp4"}),
    "mxfp4": Checkpoint(MXFP4, {"quant_method": "mxfp4"}),
    "ct-mxfp4": _compressed(MXFP4, "mxfp4-pack-quantized", {"num_bits": 4, **_GROUPS_OF_32}),
    "quark-w4a4": Checkpoint(MXFP4, _QUARK_W4A4),
    "nvfp4": _modelopt(NVFP4, "NVFP4", group_size=16),
    "ct-nvfp4": _compressed(
        NVFP4, "nvfp4-pack-quantized", {"num_bits": 4, "strategy": "tensor_group", "group_size": 16}
    ),
    "gptq-int4": _integers("gptq", 4, 128),
    "gptq-int8": _integers("gptq", 8, 128),
    "awq-int4": _integers("awq", 4, 128, zeros=True),
    "awq-int4-g32": _integers("awq", 4, 32, zeros=True),
    "quark-int4": Checkpoint(Encoding("int", 128, zeros=True, packing="quark"), _QUARK_INT4),
    "ct-int4": _integers("compressed-tensors", 4, 128),
    "ct-int4-g32": _integers("compressed-tensors", 4, 32),
    "ct-int4-asym": _integers("compressed-tensors", 4, 128, zeros=True),
    "ct-int8": _integers("compressed-tensors", 8, 128),
    "ct-int8-channel": _integers("compressed-tensors", 8, 0),
    "ct-w8a8": _compressed(Encoding("int", bits=8), "int-quantized", _CHANNEL, _TOKEN),
}
