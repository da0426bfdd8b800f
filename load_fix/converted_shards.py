"""converted-shards: load saved shards without converting their experts a second time.

`save_sharded_state` writes an engine's weights as they are, which is after vLLM has converted them
for their kernel. The loader takes them for a checkpoint's, and converts them again. That stops with
an error where the conversion changes a shape. Where it only reorders, the output is wrong.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from moepad.load_fix.reshard import saved_shards
from moepad.shared import fix_log
from moepad.shared.fix import Fault, Fix, Function, ModelBuild, Patch
from moepad.shared.formats import RESTORED_KINDS
from moepad.shared.kernels import BY_BACKEND, kernel_of
from moepad.shared.layers import backend_of, encoding_of, routed_layers
from moepad.shared.settings import DISABLE
from moepad.shared.signs import Sign

if TYPE_CHECKING:
    from torch import Tensor

_ID = "converted-shards"
Layouts = dict[str, tuple[object, object]]
"""The shape and the dtype of each of a layer's parameters."""


def _refuse(layer: Any, reason: str, cure: str = "") -> NoReturn:
    raise fix_log.RefusedError(
        f"moepad: {_ID}: {layer.layer_name}: {reason}, and the output would be wrong. Load the "
        f"original checkpoint{cure}."
    )


def _layouts(tensors: dict[str, "Tensor"]) -> Layouts:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}


def _same_bits(first: "Tensor", second: "Tensor") -> bool:
    import torch

    return torch.equal(*(each.flatten().view(torch.uint8) for each in (first, second)))


def _convert_once(layer: Any, in_files: Layouts, saved_for: str | None) -> None:
    """Watches the layer's next conversion. `saved_for` is None if the shards name no kernel."""
    method, process = layer.quant_method, layer.quant_method.process_weights_after_loading
    kind = encoding_of(layer).kind

    def process_weights_after_loading(layer: Any) -> None:
        method.process_weights_after_loading = process
        loaded = {name: getattr(layer, name).detach().clone() for name in in_files}
        process(layer)
        converted = {n: t.detach() for n, t in layer.named_parameters() if n in in_files}
        if _layouts(converted) != in_files and saved_for is None:
            return  # then this kernel's engine did not save them
        fits = _layouts(converted) == _layouts(loaded)
        if fits and all(_same_bits(converted[name], loaded[name]) for name in loaded):
            return
        if saved_for is None:
            _refuse(
                layer,
                "the saved shards do not say whether their experts are converted for this kernel "
                "already. If they are, vLLM converts them again",
                f", and save it again. If they were saved on Triton, set {DISABLE}={_ID}",
            )
        if not fits or kind not in RESTORED_KINDS:
            _refuse(layer, f"vLLM would convert the saved {kind} experts for {saved_for} again")
        for name, tensor in converted.items():
            tensor.copy_(loaded[name])
        effect = f"the saved experts are converted for {saved_for} already, and are kept as saved"
        fix_log.took_effect(_ID, id(layer.moe_config), effect)

    method.process_weights_after_loading = process_weights_after_loading


def _own_kernel(layer: Any, saved_for: str | None) -> bool:
    """Whether the layer's shards may have been saved on the kernel that it now has."""
    kernel = kernel_of(layer.quant_method, backend_of(layer)).name
    if saved_for is None or saved_for == kernel:
        return True
    if saved_for in BY_BACKEND and BY_BACKEND[saved_for].reorders(layer.moe_config.is_act_and_mul):
        reason = f"the saved experts are in the order that {saved_for} takes, not {kernel}"
        _refuse(layer, reason, ", or use the --moe-backend that the shards were saved with")
    return False


def _wrap_load(original: Function) -> Function:
    def load_weights(loader: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        # A layer that has its kernel is being loaded in place, and is not converted again.
        layers = [each for each in routed_layers(model) if not saved_shards.converted_for(each)]
        saved_for = saved_shards.read_kernels() if layers else {}
        layers = [each for each in layers if _own_kernel(each, saved_for.get(each.layer_name))]
        if not layers:
            return original(loader, model, *args, **kwargs)
        found: dict[int, tuple[object, object]] = {}

        def note(name: str, saved: "Tensor", target: "Tensor") -> None:
            found[id(target)] = (saved.shape, saved.dtype)

        with saved_shards.each_tensor(loader, model, note):
            result = original(loader, model, *args, **kwargs)
        for layer in layers:
            own = layer.named_parameters(recurse=False)
            in_files = {name: found[id(tensor)] for name, tensor in own if id(tensor) in found}
            _convert_once(layer, in_files, saved_for.get(layer.layer_name))
        return result

    return load_weights


def _faults(build: ModelBuild) -> Iterator[Fault]:
    if "sharded" not in str(build.config.load_config.load_format):
        return
    for layer in build.layers:
        kernel = kernel_of(layer.quant_method, backend_of(layer))
        if kernel.reorders(layer.moe_config.is_act_and_mul):
            detail = f"if the shards were saved on {kernel.name}, vLLM converts their experts again"
            yield Fault(detail, "Load the original checkpoint", certain=False)


FIX = Fix(
    id=_ID,
    symptom="a checkpoint from `save_sharded_state` gives wrong text with no error on FlashInfer's "
    "or AITER's kernels: its experts were saved as converted, and are converted again",
    upstream="https://github.com/vllm-project/vllm/blob/main/vllm/model_executor/model_loader/"
    "sharded_state_loader.py",
    retirement="vLLM saves the experts as a checkpoint has them, or does not convert saved ones",
    faults=_faults,
    signs=(Sign("RefusedError: moepad: converted-shards: "),),
    patches=(
        saved_shards.SAVING,
        Patch(
            saved_shards.LOADER, "ShardedStateLoader.load_weights", _wrap_load, ("self", "model")
        ),
    ),
)
