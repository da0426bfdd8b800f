"""gpt-oss-reload: hand what gpt-oss copies straight into a parameter to that parameter's loader.

During a layerwise reload, and while vLLM quantises at load, a parameter has no memory. Its loader
keeps each tensor, and writes it once the layer is complete. gpt-oss copies its sinks, and experts
that are not MXFP4, past the loader. Such a copy does nothing, and raises nothing. DeepSeek-V4 and
MiMo-V2 copy their sinks in the same way.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from moepad.load_fix.reshard.widen import is_held_back, loader_of
from moepad.shared import fix_log
from moepad.shared.fix import Fault, Fix, Function, ModelBuild, Patch, Stage, Step

_ID = "gpt-oss-reload"
_OTHER_SINKS = ("attn_sink", "attention_sink_bias")
_LAYERWISE = "vllm.model_executor.model_loader.reload.layerwise"


class _Region(NamedTuple):
    """The part of a parameter that a copy was meant for, as `as_strided` takes it."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    storage_offset: int


def _taking_regions(loader: Function) -> Function:
    def load(param: Any, loaded_weight: Any, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], _Region):
            return param.data.as_strided(*args[0]).copy_(loaded_weight)
        return loader(param, loaded_weight, *args, **kwargs)

    return load


def _copy_through_loader(module: Any, name: str, view: Any, tensor: Any) -> None:
    from vllm.model_executor.model_loader.reload.layerwise import make_online_process_loader

    parameter = getattr(module, name)
    loader = loader_of(parameter)
    assert loader is not None
    if loader.__module__ != __name__:
        parameter.weight_loader = _taking_regions(loader)
        parameter.weight_loader = make_online_process_loader(layer=module, param_name=name)
    region = _Region(view.shape, view.stride(), view.storage_offset())
    parameter.weight_loader(parameter, tensor.expand_as(view), region)
    part = "sinks" if "sink" in name else "experts"
    effect = f"the {part} go through vLLM's loader, without which they would not be loaded"
    fix_log.took_effect(_ID, id(module), effect)


def _waiting(model: Any) -> dict[int, tuple[Any, str]]:
    """The parameters without memory, by their storage, which every view of them shares."""
    return {
        parameter.untyped_storage()._cdata: (module, name)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.is_meta and is_held_back(parameter)
    }


@functools.cache
def _rerouting() -> Any:
    import torch

    class Rerouting(torch.overrides.TorchFunctionMode):
        def __init__(self, waiting: dict[int, tuple[Any, str]]) -> None:
            self._waiting, self._modes = waiting, torch._C._len_torch_dispatch_stack()

        def __torch_function__(
            self, func: Function, types: object, args: Any = (), kwargs: Any = None
        ) -> Any:
            # vLLM's loader makes copies too, in order to count them under a mode of its own.
            direct = torch._C._len_torch_dispatch_stack() == self._modes
            if func is torch.Tensor.copy_ and direct and args[0].is_meta:
                view, tensor = args[:2]
                if owner := self._waiting.get(view.untyped_storage()._cdata):
                    _copy_through_loader(*owner, view, tensor)
                    return view
            return func(*args, **(kwargs or {}))

    return Rerouting


def _wrap_load(original: Function) -> Function:
    def load_weights(model: Any, *args: Any, **kwargs: Any) -> Any:
        if not (waiting := fix_log.decide(_ID, _waiting, model)):
            return original(model, *args, **kwargs)
        with _rerouting()(waiting):
            return original(model, *args, **kwargs)

    return load_weights


def _copies_its_sinks(build: ModelBuild) -> bool:
    """Of a model other than gpt-oss."""
    parameters = build.model.named_parameters()
    return any(name.endswith(_OTHER_SINKS) and not loader_of(each) for name, each in parameters)


def _reroute_other_sinks(build: ModelBuild) -> None:
    """These models have a class for each vendor and for each draft, so the instance is patched."""
    if _copies_its_sinks(build):
        original = build.model.load_weights
        load = _wrap_load(lambda _, *args, **kwargs: original(*args, **kwargs))
        build.model.load_weights = functools.partial(load, build.model)


def _faults(build: ModelBuild) -> Iterator[Fault]:
    if _copies_its_sinks(build):
        detail = "a reload leaves the attention sinks as they were"
        yield Fault(detail, "Restart the server with the new weights", on_reload=True)
    if build.model_config.hf_config.model_type != "gpt_oss":
        return
    if any(each.is_meta and is_held_back(each) for x in build.layers for each in x.parameters()):
        detail = "the experts are quantised before their weights have been written"
        yield Fault(detail, "Drop --quantization")
        return
    names = {each.quant_config and each.quant_config.get_name() for each in build.layers}
    sinks = (each for name, each in build.model.named_parameters() if name.endswith("sinks"))
    if names != {"gpt_oss_mxfp4"} or not all(map(loader_of, sinks)):
        detail = "a reload leaves some of gpt-oss's weights as they were"
        yield Fault(detail, "Restart the server with the new weights", on_reload=True)


FIX = Fix(
    id=_ID,
    symptom="gpt-oss keeps its old sinks after a reload, and its old experts too unless they are "
    "MXFP4; quantised at load, its experts are never loaded. DeepSeek-V4 and MiMo-V2 keep their "
    "old sinks too. None of it gives an error",
    upstream="https://github.com/vllm-project/vllm/blob/main/vllm/model_executor/models/gpt_oss.py",
    retirement="these models load every tensor through its parameter's loader",
    faults=_faults,
    patches=(
        Patch(_LAYERWISE, "make_online_process_loader", None, ("layer", "param_name")),
        Patch("vllm.model_executor.models.gpt_oss", "GptOssModel.load_weights", _wrap_load),
    ),
    steps=(Step(Stage.MEND, _reroute_other_sinks),),
)
