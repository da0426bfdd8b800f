"""Has the worker try the decode kernel once vLLM's own are tuned, and before any graph is captured.

This module imports neither torch nor Triton, so a server without `fast` pays nothing for it.
"""

import functools
from typing import Any

from moepad.shared.fix import Function, Patch
from moepad.shared.fix_log import logger
from moepad.shared.patching import Hooks

_give_up = functools.partial(logger.warning, "moepad: decoding keeps vLLM's own kernel: %s")


def _choose(worker: Any) -> None:
    import torch

    from moepad.load_fix.decode import choice

    config = worker.vllm_config.compilation_config
    runners = config.static_forward_context.values()  # those of a draft too
    layers = [each.routed_experts for each in runners if hasattr(each, "routed_experts")]
    if torch.cuda.is_available():
        with torch.inference_mode():
            choice.choose(layers, config.cudagraph_capture_sizes or ())


def _wrap_warmup(original: Function) -> Function:
    def kernel_warmup(worker: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(worker, *args, **kwargs)
        try:
            _choose(worker)
        except Exception as error:  # only speed is at stake
            _give_up(f"trying the decode kernel failed on this vLLM ({error!r})")
        return result

    return kernel_warmup


@functools.cache
def install() -> None:
    module = "vllm.model_executor.warmup.kernel_warmup"
    Hooks((Patch(module, "kernel_warmup", _wrap_warmup, ("worker",)),), _give_up).start()
