"""Has vLLM build a model on the meta device, where weights have shapes and take no memory."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors
from torch.utils._pytree import tree_leaves, tree_map_only

from moepad.shared.errors import DeviceNeededError

_MOST_WITH_VALUES = 2**12
"""Constructors read small tensors back, such as the map of a rank's experts."""
_WITHOUT_VALUES = (torch.empty, torch.empty_strided, torch.empty_like, torch.Tensor.new_empty)
# Each would make a CUDA context, which takes some hundred MiB of the GPU.
_IDLE = {
    torch.cuda: "current_stream default_stream _set_stream_by_id set_device synchronize",
    torch.accelerator: "current_stream set_stream set_device_index synchronize",
}


class _NoStream(torch.Stream):
    def __new__(cls, *_: Any, **__: Any) -> Any:
        return mock.MagicMock()


def _is_gpu(device: object) -> bool:
    if isinstance(device, str | torch.device):
        return torch.device(device).type not in ("cpu", "meta")
    return type(device) is int


def _create(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if func in (torch.tensor, torch.as_tensor, torch.asarray) and not torch.is_tensor(args[0]):
        return func(*args, **kwargs | {"device": "cpu"})
    empty = func(*args, **kwargs | {"device": "meta"})
    like_meta = any(torch.is_tensor(each) and each.is_meta for each in args)
    if func in _WITHOUT_VALUES or like_meta or empty.numel() > _MOST_WITH_VALUES:
        return empty
    return func(*args, **kwargs | {"device": "cpu"})


def _compute(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    try:
        return func(*args, **kwargs)
    except (RuntimeError, TypeError) as error:
        tensors = filter(torch.is_tensor, tree_leaves((args, kwargs)))
        on_meta = {each.is_meta for each in tensors}
        if on_meta == {True, False}:
            moved = tree_map_only(torch.Tensor, lambda each: each.to("meta"), (args, kwargs))
            return _compute(func, *moved)
        if True in on_meta:
            words = str(error).strip().partition("\n")[0]
            raise DeviceNeededError(f"it computes with a tensor's values ({words})") from error
        raise


class _OnMeta(TorchFunctionMode):
    """What is asked for on the CPU stays there. Of the rest, only small values are kept."""

    def __init__(self, may_use_gpu: bool) -> None:
        super().__init__()
        self._may_use_gpu = may_use_gpu

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = {key: value for key, value in (kwargs or {}).items() if key != "pin_memory"}
        device = kwargs.get("device")
        if func in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        if func is torch._C._nn._parse_to:  # `Module.to`, which goes on to move each tensor
            return func(*args, **kwargs)
        if func is torch.Tensor.to:
            args = [args[0].device if _is_gpu(each) else each for each in args]
            kwargs |= {"device": args[0].device} if _is_gpu(device) else {}
        elif _is_gpu(device) and self._may_use_gpu:
            return func(*args, **kwargs)
        elif _is_gpu(device) or (device is None and func in _device_constructors()):
            return _create(func, args, kwargs)
        return _compute(func, args, kwargs)


@contextmanager
def without_a_context() -> Iterator[None]:
    """The GPU still says what it is, so vLLM chooses the kernels that it would choose."""
    with ExitStack() as patches:
        for module, names in _IDLE.items():
            for name in names.split():
                patches.enter_context(mock.patch.object(module, name))
        patches.enter_context(mock.patch.object(torch.cuda.Stream, "__new__", _NoStream.__new__))
        patches.enter_context(mock.patch.object(torch, "Stream", _NoStream))
        yield


def without_weights(may_use_gpu: bool = False) -> TorchFunctionMode:
    """With `may_use_gpu`, a tensor that is asked for on a GPU by name is made there. A process
    that goes on to run kernels needs that, since vLLM keeps some of them for later layers."""
    return _OnMeta(may_use_gpu)


def build_model(config: Any, model_config: Any, prefix: str = "", may_use_gpu: bool = False) -> Any:
    """The model of the current rank, from the VllmConfig and its own or its draft's ModelConfig."""
    from vllm.model_executor.model_loader import utils
    from vllm.utils.torch_utils import set_default_torch_dtype

    utils.get_model_architecture(model_config)  # some files compute as they are imported
    with set_default_torch_dtype(model_config.dtype), without_weights(may_use_gpu):
        return utils.initialize_model(config, model_config=model_config, prefix=prefix)


def holds_a_context() -> bool:
    """Whether some library has made one after all."""
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    return any(torch._C._cuda_hasPrimaryContext(gpu) for gpu in gpus)  # type: ignore[attr-defined]
