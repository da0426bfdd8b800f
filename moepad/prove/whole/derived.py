"""The headers of a checkpoint of which there is only the config.

Transformers gives the names under which it would save the model. vLLM says which of those matrices
the config quantises, and which tensors it then wants for them.
"""

import functools
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from moepad.guard.dry_run import build, lone_rank
from moepad.harness import meta_build
from moepad.harness.oracle import weights
from moepad.harness.oracle.tensors import stored
from moepad.harness.process.groups import describe_error
from moepad.preflight.inputs.model import text_config
from moepad.preflight.inputs.source import CONFIG
from moepad.prove.whole.headers import Header, Headers
from moepad.prove.whole.padding import real_config
from moepad.prove.whole.request import WholeRequest
from moepad.prove.whole.seeding import DTYPES
from moepad.prove.writable import writable
from moepad.shared.errors import UndeterminedError
from moepad.shared.formats import Encoding, is_a, read_encoding
from moepad.shared.layers import encoding_of, is_routed, matrix_tensors, method_of

_WAY_OUT = "Give the folder with its safetensors files, or its Hub id"
_IN_A_LAYER = re.compile(r"layers\.(\d+)\.(.*)")
_Format = tuple[Encoding, dict[str, torch.dtype]]
"""With the tensors that vLLM has for such a matrix."""


def _header(shape: torch.Size, dtype: torch.dtype) -> Header:
    return Header(tuple(shape), next(name for name, each in DTYPES.items() if each == dtype))


def _as_transformers_saves(folder: Path, trust_remote_code: bool) -> dict[str, torch.Tensor]:
    import transformers
    from transformers.core_model_loading import revert_weight_conversion

    trust = {"trust_remote_code": trust_remote_code}
    config = transformers.AutoConfig.from_pretrained(folder, **trust)
    has_tower = config.get_text_config() is not config
    auto = getattr(transformers, f"AutoModelFor{'ImageTextToText' if has_tower else 'CausalLM'}")
    with torch.device("meta"):
        model = auto.from_config(config, dtype=config.dtype or torch.bfloat16, **trust)
    tied = getattr(model, "all_tied_weights_keys", {})
    untied = {name: each for name, each in model.state_dict().items() if name not in tied}
    return dict(revert_weight_conversion(model, untied))


def _place(name: str) -> str:
    """The same for a matrix in the checkpoint and in vLLM, whose prefixes may differ."""
    found = _IN_A_LAYER.search(name)
    if not found:
        return name.rpartition(".")[2]
    return f"{found[1]}.{'experts' if re.search(r'(?<!_)experts', found[2]) else found[2]}"


def _formats(model: Any) -> Iterator[tuple[str, _Format]]:
    packed: dict[str, list[str]] = {}
    for name, module in model.named_modules():
        packed |= getattr(module, "packed_modules_mapping", None) or {}
        if is_routed(module):
            tensors, method = matrix_tensors(module, "w2"), module.quant_method
            names, read = [name], functools.partial(encoding_of, module)
        elif is_a(type(module), "LinearBase"):
            tensors, method = dict(module.named_parameters(recurse=False)), method_of(module)
            parent, _, own = name.rpartition(".")
            names = [f"{parent}.{each}" for each in (own, *packed.get(own, ()))]
            shape = (module.output_size, module.input_size)
            read = functools.partial(read_encoding, tensors, method, *shape)
        else:
            continue
        if "Unquantized" not in type(method).__name__:
            wanted = {key: each.dtype for key, each in tensors.items() if key != "bias"}
            yield from ((_place(each), (writable(method, read), wanted)) for each in names)


def _quantised_in_vllm(request: WholeRequest, folder: Path) -> dict[str, _Format]:
    model = replace(request.model, file=folder / CONFIG)
    config = real_config(replace(request, model=model, hf_overrides={}), folder, {})
    with meta_build.without_a_context():
        build.create_worker(config)
        with lone_rank.as_rank(config, 0) as own:
            return dict(_formats(meta_build.build_model(own, own.model_config)))


@functools.cache
def _shapes(encoding: Encoding, rows: int, columns: int) -> dict[str, torch.Size]:
    tensors = stored(weights.projection(encoding, rows, columns, 0))
    return {part: tensor.shape for part, tensor in tensors.items()}


def _matrices(name: str, shape: torch.Size, hidden: int) -> Iterator[tuple[str, int, int]]:
    """Each with its rows and columns. Quantisers write stacked experts one by one."""
    if len(shape) == 2:
        yield name, shape[0], shape[1]
        return
    experts, _, own = name.rpartition(".")
    parts = {"gate_up_proj": ("gate_proj", "up_proj")}.get(own, (own,))
    width = shape[1:].numel() // hidden // len(parts)
    sizes = (hidden, width) if own == "down_proj" else (width, hidden)
    for expert in range(shape[0]):
        yield from ((f"{experts}.{expert}.{part}", *sizes) for part in parts)


def _gpt_oss_experts(name: str, shape: torch.Size) -> Headers:
    """As published, in MXFP4."""
    groups = (shape[0], shape[2], shape[1] // 32)
    return {f"{name}_blocks": Header((*groups, 16), "U8"), f"{name}_scales": Header(groups, "U8")}


def derive_headers(request: WholeRequest, folder: Path) -> Headers:
    """Of the config in `folder`."""
    if request.settings.get("speculative_config", {}).get("method") == "mtp" and not request.draft:
        raise UndeterminedError(f"the config does not name the MTP layers' tensors. {_WAY_OUT}")
    try:
        plain = _as_transformers_saves(folder, bool(request.settings.get("trust_remote_code")))
    except Exception as error:
        cause = describe_error(error).partition("\n")[0][:200]
        raise UndeterminedError(
            f"Transformers cannot name the tensors of this config ({cause}). {_WAY_OUT}"
        ) from error
    configs = (request.model.config, text_config(request.model.config))
    is_quantised = any(each.get("quantization_config") for each in configs)
    formats = _quantised_in_vllm(request, folder) if is_quantised else {}
    headers, hidden = {}, configs[1]["hidden_size"]
    for name, tensor in plain.items():
        module = name.removesuffix(".weight")
        if _place(module) not in formats or tensor.ndim < 2 or name.endswith("bias"):
            headers[name] = _header(tensor.shape, tensor.dtype)
        elif tensor.ndim > 2 and configs[1].get("model_type") == "gpt_oss":
            headers |= _gpt_oss_experts(name, tensor.shape)
        else:
            encoding, wanted = formats[_place(module)]
            for matrix, rows, columns in _matrices(module, tensor.shape, hidden):
                shapes = _shapes(encoding, rows, columns)
                parts = shapes.keys() & wanted.keys()
                headers |= {f"{matrix}.{p}": _header(shapes[p], wanted[p]) for p in parts}
    return headers
