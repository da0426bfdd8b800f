"""What the installed vLLM builds: its own model block, oracle, rounding, repacking and pads.

Import this only after `compare_gpu.pretend`.
"""

import contextlib
import inspect
import re
import traceback
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from vllm._aiter_ops import rocm_aiter_ops
from vllm.config import (
    EPLBConfig,
    LoadConfig,
    LoRAConfig,
    VllmConfig,
    set_current_vllm_config,
)
from vllm.distributed import parallel_state
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import (
    LinearBase,
    MergedColumnParallelLinear,
    RowParallelLinear,
    UnquantizedLinearMethod,
)
from vllm.platforms import current_platform

from moepad.guard.verdict import judge_built
from moepad.harness import configure
from moepad.preflight.inputs.serve import Serve
from moepad.shared.fix_log import RefusedError
from moepad.shared.kernels import kernel_of
from moepad.shared.patching import module_exists
from moepad.shared.plan import ALIGN_SHARDS
from moepad.shared.state import state_of
from tools.compare.grid import Variant
from tools.compare.pretended_gpu import ConvertingOnMeta

# The class that builds a model's MoE layer, and the files that have it in some release.
BLOCKS = {
    "gpt_oss": "model_executor.models.gpt_oss:MLPBlock",
    "qwen3_moe": "model_executor.models.qwen3_moe:Qwen3MoeSparseMoeBlock",
    "deepseek_v3": "model_executor.models.deepseek_v2:DeepseekV2MoE",
    "llama4_text": "model_executor.models.llama4:Llama4MoE",
    "nemotron_h": "model_executor.models.nemotron_h models.nemotron_h.common.model:NemotronHMoE",
    "gemma4": "model_executor.models.gemma4:Gemma4DecoderLayer",
    "deepseek_v4": "models.deepseek_v4.{vendor}.model:DeepseekV4MoE",
    "deepseek_v41": "models.deepseek_v41.{vendor}.model:DeepseekV4MoE",
    "minimax_m3_vl": "models.minimax_m3.{vendor}.model:MiniMaxM3MoE",
    "step3p5": "model_executor.models.step3p5:FusedMoEBlock",
    "kimi_k3": "models.kimi_k3.{vendor}.{kimi}:KimiMoE",
}
LAYER = 3
# The refusals that vLLM makes with an assertion.
ASSERTED = re.compile(r"(?i)^mori|group_size|strategy == .group|% tp_size|^only symmetric")
# Backends whose repacking can pad or refuse a size. Humming does that inside its own library.
REPACKS = re.compile(
    r"FLASHINFER_[A-Z]+(_BATCHED)?|(FLASHINFER_)?B12X|VLLM_CUTLASS|MARLIN|CUTLASS_MXFP4_MXFP4"
)

_repacked: dict[object, dict[str, Any]] = {}


class ModelBlock:
    def __init__(self, folder: Path, variant: Variant, dense_too: bool) -> None:
        dtype = "bfloat16" if variant.dtype == "auto" else variant.dtype
        asked = (variant.quantization, variant.quantization_config)
        model = configure.model_config(folder, *asked, dtype=dtype, max_model_len=128)
        # Bare, since each point of the grid sets the rest anew, and a whole one is slow to make.
        self.config = VllmConfig()
        self.config.model_config = model
        self.config.quant_config = VllmConfig._get_quantization_config(model, LoadConfig())
        if self.config.quant_config and not dense_too:
            _quantise_experts_only(self.config.quant_config)
        rocm = current_platform.is_rocm()
        target = BLOCKS[model.hf_config.model_type].format(
            vendor="amd" if rocm else "nvidia", kimi="linear" if rocm else "model"
        )
        files, _, name = target.partition(":")
        module = import_module(next(filter(module_exists, (f"vllm.{x}" for x in files.split()))))
        self.block = getattr(module, name)
        # Parts of a block that need the GPU, and that have no say in the experts' sizes.
        vars(module).update(Gemma4Attention=mock.MagicMock, LatentMoERunner=mock.MagicMock)

    def observe(self, serve: Serve, guarded: bool) -> dict[str, Any]:
        with self._serving(serve), torch.device("meta"), ConvertingOnMeta():
            dense_refusals: list[Exception] = []
            try:
                layer = self._build(dense_refusals)
            except (ValueError, NotImplementedError, RefusedError) as error:
                return {"refused": str(error)[:300]}
            except Exception as error:
                line = traceback.extract_tb(error.__traceback__)[-1].line or ""
                if isinstance(error, AssertionError) and ASSERTED.search(f"{error} {line}"):
                    return {"refused": f"{error} {line}"}
                frames = traceback.extract_tb(error.__traceback__)
                where = next(frame for frame in reversed(frames) if "vllm" in frame.filename)
                return {"crashed": f"{error!r:.200} in {where.filename}:{where.lineno}"}
            if not isinstance(layer, RoutedExperts):
                return _describe_mega_moe(layer) | {"shared_refused": bool(dense_refusals)}
            return (
                {"tokens_fit": _tokens_fit(layer)}
                | ({"guard_refuses": _left(self.config, layer)} if guarded else {})
                | _describe(layer)
                | {"aligned": state_of(layer.moe_config).resharded_by == ALIGN_SHARDS}
                | {"shared_refused": bool(dense_refusals)}
            )

    @contextlib.contextmanager
    def _serving(self, serve: Serve) -> Iterator[None]:
        layout, config = serve.layout, self.config
        all2all: dict[str, Any] = (
            {} if serve.all2all_backend == "auto" else {"all2all_backend": serve.all2all_backend}
        )
        config.parallel_config = configure.parallel_config(
            *(layout.tp, layout.dp, layout.expert_parallel, layout.pcp),
            enable_eplb=serve.eplb,
            eplb_config=EPLBConfig(num_redundant_experts=0),
            nnodes=serve.nodes,
            **all2all,
        )
        config.kernel_config.moe_backend = serve.moe_backend
        config.lora_config = LoRAConfig() if serve.lora else None
        getattr(config, "_maybe_fall_back_from_auto_one_sided_all2all", lambda: None)()
        config.compilation_config.static_forward_context.clear()
        sizes = {"TP": layout.tp, "DP": layout.dp, "PCP": layout.pcp, "EP": layout.ranks, "PP": 1}
        for name, size in sizes.items():
            ranks = SimpleNamespace(size=lambda size=size: size, rank=lambda: 0)
            group = SimpleNamespace(world_size=size, rank_in_group=0, device_group=ranks)
            group.device = torch.device("cpu")
            setattr(parallel_state, f"_{name}", group)
        torch.set_default_dtype(config.model_config.dtype)
        with set_current_vllm_config(config):
            yield

    def _build(self, dense_refusals: list[Exception]) -> Any:
        config = self.config
        known = {
            "vllm_config": config,
            "config": config.model_config.hf_text_config,
            "quant_config": config.quant_config,
            "parallel_config": config.parallel_config,
            "prefix": f"model.layers.{LAYER}.mlp",
            "layer_idx": LAYER,
            "layer_id": LAYER,
            "num_hash_layers": 0,
            "use_sequence_parallel": config.parallel_config.use_sequence_parallel_moe,
        }
        wanted = inspect.signature(self.block.__init__).parameters
        built = []
        original = RoutedExperts.__init__

        def record(layer: Any, *args: Any, **kwargs: Any) -> None:
            original(layer, *args, **kwargs)
            built.append(layer)

        def carry_on(linear: Any, *args: Any, **kwargs: Any) -> None:
            try:
                inits[type(linear)](linear, *args, **kwargs)
            except ValueError as error:
                dense_refusals.append(error)
            except ImportError:  # Humming's linear kernels load the CUDA driver.
                pass

        inits = {cls: cls.__init__ for cls in (MergedColumnParallelLinear, RowParallelLinear)}
        with contextlib.ExitStack() as patches:
            patches.enter_context(mock.patch.object(RoutedExperts, "__init__", record))
            for cls in inits:
                patches.enter_context(mock.patch.object(cls, "__init__", carry_on))
            block = self.block(**{name: value for name, value in known.items() if name in wanted})
        return built[0] if built else block.experts


def _describe_mega_moe(experts: Any) -> dict[str, Any]:
    sizes = [experts.hidden_size, experts.intermediate_size]
    return {
        "backend": "DEEPGEMM_MEGA_MOE",
        "created": sizes,
        "allocated": sizes,
        "aligned": False,
        "guard_refuses": [],
        "tokens_fit": True,
    }


def _left(config: Any, layer: Any) -> list[str]:
    """What the guard finds unmended. The AMD fixes stay out, so that stock's pads can be seen."""
    return [name for name in judge_built(config, layer).findings if not name.startswith("aiter-")]


def _tokens_fit(layer: Any) -> bool:
    """What vLLM asserts once the weights have loaded: the experts take tokens as they are sent."""
    kernel, config = getattr(layer.quant_method, "experts_cls", None), layer.moe_config
    if kernel is None:
        return True
    parallel, takes = config.moe_parallel_config, "Batched" in kernel.activation_format().name
    if parallel.use_all2all_kernels:  # whose libraries are not here
        sent = parallel.use_deepep_ll_kernels or parallel.use_nixl_ep_kernels
        return bool(sent == takes)
    with mock.patch.object(parallel_state._EP, "device_communicator", create=True):
        sender = maybe_make_prepare_finalize(config, None, allow_new_interface=True)
    return ("Batched" in sender.activation_format.name) == takes


def _quantise_experts_only(quant_config: Any) -> None:
    choose = quant_config.get_quant_method
    quant_config.get_quant_method = lambda layer, prefix: (
        UnquantizedLinearMethod() if isinstance(layer, LinearBase) else choose(layer, prefix)
    )


def _describe(layer: Any) -> dict[str, Any]:
    config, method = layer.moe_config, layer.quant_method
    backend, created = _backend(method), [config.hidden_dim, config.intermediate_size_per_partition]
    seen: dict[str, Any] = {"backend": backend, "created": created, "allocated": created}
    if "TRTLLM_MXFP4" in backend:
        seen["monolithic"] = method.experts_cls.is_monolithic()
    # Zero points are converted by NumPy, and quantising at load runs a kernel. Both need data.
    at_load = getattr(method, "uses_meta_device", False)
    if not at_load and any(
        cls.__name__ == "AiterExperts" for cls in getattr(method, "experts_cls", object).__mro__
    ):
        seen["pads"] = _aiter_pads(layer)
    as_created = backend == "MARLIN" and hasattr(method, "mxfp4_backend")
    if at_load or any(tensor.dtype == torch.int32 for tensor in layer.parameters()):
        del seen["allocated"]
        return seen
    if REPACKS.fullmatch(backend) and current_platform.is_cuda() and not as_created:
        scales = getattr(getattr(layer, "w13_weight_scale", None), "ndim", 0)
        key = (type(method), backend, config.activation, scales, *created)
        if key not in _repacked:
            _repacked[key] = _repack(layer)
        seen |= _repacked[key]
    return seen


def _backend(method: Any) -> str:
    if getattr(method, "use_cutlass_mxfp4", False):
        return "CUTLASS_MXFP4_MXFP4"
    if "Mxfp6" in type(method).__name__:
        return kernel_of(method).name
    schemes = ("mxfp4", "nvfp4", "fp8", "mxfp8", "int8", "wna16", "wna16_moe", "unquantized")
    backends = (getattr(method, f"{scheme}_backend", None) for scheme in schemes)
    # Through 0.26, the integers' Triton fallback is a method with no backend.
    return next((str(backend.name) for backend in backends if backend), "TRITON")


class _RepackedError(Exception):
    """Ends `process_weights_after_loading` where it would go on to build the kernel."""


def _repack(layer: Any) -> dict[str, Any]:
    """The sizes after vLLM's conversion to the kernel's layout, which one expert shows."""
    config, method = layer.moe_config, layer.quant_method
    for name, weight in list(layer.named_parameters(recurse=False)):
        if weight.ndim and name.startswith(("w13_", "w2_")):
            setattr(layer, name, torch.nn.Parameter(weight[:1], requires_grad=False))
    layer.num_experts = layer.local_num_experts = config.num_local_experts = method.num_experts = 1
    before = getattr(layer, "w2_weight_packed", None)
    before = layer.w2_weight if before is None else before
    values_a_byte = config.hidden_dim * config.intermediate_size_per_partition / before.nbytes
    try:
        with mock.patch.object(method, "get_fused_moe_quant_config", side_effect=_RepackedError):
            method.process_weights_after_loading(layer)
    except _RepackedError:
        values = layer.w2_weight.nbytes * values_a_byte
        return {"allocated": [config.hidden_dim, int(values / config.hidden_dim)]}
    except (AssertionError, RuntimeError, ValueError) as error:
        return {"allocated": None, "after_loading": repr(error)[:300]}
    raise LookupError(f"{type(method).__name__} built no kernel")


def _aiter_pads(layer: Any) -> list[int]:
    config, method = layer.moe_config, layer.quant_method
    experts = method.experts_cls(config, method.get_fused_moe_quant_config(layer))
    tokens, ids = torch.empty(1, config.hidden_dim), torch.empty(1, config.experts_per_token)
    given = dict.fromkeys(inspect.signature(experts.apply).parameters) | {
        "output": tokens,
        "hidden_states": tokens,
        "topk_weights": ids,
        "topk_ids": ids,
        "activation": config.activation,
    }
    with mock.patch.object(rocm_aiter_ops, "fused_moe", return_value=tokens) as kernel:
        experts.apply(**given)
    return [kernel.call_args.kwargs[name] for name in ("hidden_pad", "intermediate_pad")]
