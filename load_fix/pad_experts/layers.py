"""Has vLLM build a layer's routed experts in the shares that its kernel expects.

Only a built layer shows its kernel. So vLLM builds it first, and a layer that needs no spares stays
exactly that. Any other is dropped while still empty, and built again.
"""

from collections.abc import Iterator
from typing import Any, NoReturn

from moepad.load_fix.pad_experts import spares
from moepad.load_fix.pad_experts.held import TimesItsShare, held_experts, in_words
from moepad.load_fix.reshard import features
from moepad.load_fix.reshard.rebuild import restorer
from moepad.shared import fix_log
from moepad.shared.expert_shares import (
    FUSED_SHARED_EXPERTS,
    PAD_EXPERTS,
    Shares,
    Spread,
    plan_shares,
)
from moepad.shared.features import obstacle
from moepad.shared.fix import Fault, Function, ModelBuild, Patch
from moepad.shared.kernels import kernel_of
from moepad.shared.layers import FUSED_MOE, backend_of, logical_experts
from moepad.shared.state import remember, state_of


def _plan(layer: Any, gpt_oss: bool = False) -> Shares | None:
    config, method = layer.moe_config, layer.quant_method
    if config.ep_size == 1:
        return None
    parallel, experts_cls = config.moe_parallel_config, getattr(method, "experts_cls", None)
    spread = Spread(
        logical_experts(config),
        parallel.ep_size,
        kernel_of(method, backend_of(layer)),
        monolithic=experts_cls is not None and experts_cls.is_monolithic(),
        all2all=parallel.all2all_backend if parallel.use_all2all_kernels else "",
        round_robin=layer.expert_map_manager.placement_strategy == "round_robin",
        lora=config.is_lora_enabled,
        gpt_oss=gpt_oss,
    )
    return plan_shares(spread)


def faults(build: ModelBuild) -> Iterator[Fault]:
    for layer in build.layers:
        if shares := _plan(layer, build.model_config.hf_config.model_type == "gpt_oss"):
            yield Fault(shares.reason, "Drop --enable-expert-parallel")


def _refuse(layer: Any, shares: Shares, feature: str) -> NoReturn:
    raise fix_log.RefusedError(
        f"moepad: {PAD_EXPERTS}: {shares.reason}, which cannot be mended with {feature}. Drop "
        "that, or drop --enable-expert-parallel; `moepad check --gpus N` lists the layouts that "
        f"work. (In {layer.layer_name}.)"
    )


def _obstacle_to_spares(layer: Any) -> str:
    """These number other experts from where the spares would start."""
    config = layer.moe_config
    if config.moe_parallel_config.enable_eplb:
        return "--enable-eplb"
    if getattr(layer.expert_map_manager, "num_fused_shared_experts", 0):
        return f"{FUSED_SHARED_EXPERTS}=1"
    if config.num_logical_experts != config.num_experts:
        return "a checkpoint that leaves some experts out"
    return ""


def _add_spares(config: Any, manager: Any, count: int) -> None:
    """To vLLM it is a checkpoint with more experts. Only the router keeps the true number."""
    remember(config, state_of(config)._replace(spare_experts=count))
    config.num_experts = config.num_logical_experts = config.num_experts + count
    manager.update(config.moe_parallel_config, global_num_experts=config.num_experts)
    config.num_local_experts = manager.local_num_experts


def _tell_kernel(layer: Any, held: range) -> None:
    kernel = layer.quant_method.moe_kernel.fused_experts
    if not hasattr(kernel, "ep_rank"):
        fix_log.unrecognised(PAD_EXPERTS, f"{type(kernel).__name__} has no ep_rank")
    kernel.ep_rank = TimesItsShare(held)


def _after_each_load(layer: Any, shares: Shares) -> None:
    """Every load and reload builds a new kernel."""
    config, held = layer.moe_config, held_experts(layer)
    effect = f"{shares.reason}, so the kernel is told that this rank holds {in_words(held)}"
    if shares.spares:
        effect = f"{shares.reason}, so this rank holds {in_words(held)}"
        if unused := config.num_local_experts - len(held):
            effect += f", and {unused} spare that no token is routed to"
    process = layer.quant_method.process_weights_after_loading

    def process_weights_after_loading(layer: Any) -> None:
        process(layer)
        if shares.tells_kernel:
            _tell_kernel(layer, held)
        fix_log.took_effect(PAD_EXPERTS, id(config), effect)

    layer.quant_method.process_weights_after_loading = process_weights_after_loading


def _wrap_init(original: Function) -> Function:
    def init(layer: Any, moe_config: Any, *args: Any, **kwargs: Any) -> None:
        config = moe_config
        restore = restorer(layer, config)
        original(layer, config, *args, **kwargs)
        if not (shares := fix_log.decide(PAD_EXPERTS, _plan, layer)):
            return
        if shares.obstacle:
            _refuse(layer, shares, shares.obstacle)
        if not (shares.spares or shares.tells_kernel):  # the layer is right, and a loader is not
            return
        fix_log.commit(PAD_EXPERTS)
        if feature := obstacle(PAD_EXPERTS, features.server_flags()):
            _refuse(layer, shares, feature)
        if shares.spares:
            if feature := _obstacle_to_spares(layer):
                _refuse(layer, shares, feature)
            manager = layer.expert_map_manager
            restore()
            _add_spares(config, manager, shares.spares)
            original(layer, config, *args, **kwargs)
            spares.fill_on_load(layer, range(logical_experts(config), config.num_experts))
        _after_each_load(layer, shares)

    return init


PATCHES = (
    Patch(f"{FUSED_MOE}.expert_map_manager", "ExpertMapManager.update"),
    Patch(
        f"{FUSED_MOE}.routed_experts",
        "RoutedExperts.__init__",
        _wrap_init,
        ("self", "moe_config"),
    ),
)
