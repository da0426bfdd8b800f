"""Tells vLLM of more heads than the checkpoint has, before it sizes anything from its config."""

import operator
from contextvars import ContextVar
from typing import Any

from moepad.load_fix.reshard import features, kv_transfer, own_minimax_m3
from moepad.shared import admission, building, fix_log, padded_heads
from moepad.shared.architectures import (
    COUNTS,
    DRAFTS,
    PADDED,
    Architecture,
    hidden_size_misfit,
    read_heads,
    unlisted,
)
from moepad.shared.attention_kinds import padded_keys
from moepad.shared.fix import Function, ModelBuild, Patch, Stage, Step
from moepad.shared.head_plan import HeadPlan, Heads, Mixer, plan_heads, working_sizes
from moepad.shared.plan import PAD_HEADS, PAD_MAMBA_HEADS

CONFIG = "vllm.config.vllm"


_verifying: ContextVar[Any] = ContextVar("verifying", default=None)
"""The VllmConfig that was made last. vLLM checks its ModelConfig without passing it on."""


def _listed(model: Any) -> Architecture | None:
    return PADDED.get(model.architecture) or DRAFTS.get(model.architecture)


def _known(model: Any) -> Architecture | None:
    if not _listed(model) and admission.admitted_by(model):
        return unlisted(model.architecture, model.hf_text_config.to_dict())
    return _listed(model)


def _kinds(model: Any) -> list[Heads]:
    known, text = _known(model), model.hf_text_config.to_dict()
    if known is None:
        return []
    return read_heads(known, model.hf_config.to_dict(), text, model.quantization or "")


def _write(text: Any, plans: list[HeadPlan], kinds: list[Heads]) -> None:
    table = text.to_dict()
    changes: dict[str, Any] = {}
    for each in plans:
        changes |= padded_keys(table, each, COUNTS[each.mixer])
    if plans[0].mixer is Mixer.ATTENTION:  # or it would be derived from the number of heads
        changes["head_dim"] = kinds[0].head_rows
        changes |= own_minimax_m3.index_heads(table, plans[0])
    if "linear_num_heads" in changes and (own := table.get("linear_attn_config")):
        changes["linear_attn_config"] = own | {"num_heads": changes["linear_num_heads"]}
    record = padded_heads.PaddedHeads(plans, {key: table.get(key) for key in changes})
    for key, value in (changes | {padded_heads.KEY: record.as_json()}).items():
        setattr(text, key, value)


def _plans(model: Any, ranks: int) -> tuple[list[HeadPlan], list[Heads]]:
    kinds = _kinds(model)
    return [
        each for each in plan_heads(kinds, ranks) if fix_log.is_patched(each.mixer.fix_id)
    ], kinds


def _pad(model: Any, ranks: int) -> None:
    """Once: vLLM copies a VllmConfig many times, and the copies share their ModelConfigs."""
    if done := padded_heads.plans_of(model):
        if done[0].ranks != ranks:
            raise fix_log.RefusedError(
                f"moepad: {done[0].mixer.fix_id}: this ModelConfig's heads are padded for "
                f"TP{done[0].ranks}. Make a new one for TP{ranks}."
            )
        return
    if ranks == 1 or not _known(model):
        return
    owner = PAD_HEADS if fix_log.is_patched(PAD_HEADS) else PAD_MAMBA_HEADS
    plans, kinds = fix_log.decide(owner, _plans, model, ranks) or ([], [])
    if plans:
        _write(model.hf_text_config, plans, kinds)
        model.model_arch_config = model.get_model_arch_config()


def _unknown_draft(config: Any, fix_id: str, reason: str) -> fix_log.RefusedError:
    return fix_log.RefusedError(
        f"moepad: {fix_id}: {reason}, and padding has not been shown to be right with a draft of "
        f"the architecture {features.draft_of(config).architecture}. "
        f"{admission.how_to_admit(config)}. Or drop the draft, or use {features.UNPADDED}."
    )


def _heads_misfit(model: Any, ranks: int) -> str:
    heads = model.model_arch_config.total_num_attention_heads
    groups = model.get_total_num_kv_heads()
    if not heads or ranks in working_sizes(heads, groups, ranks):
        return ""
    return f"{heads} attention heads with {groups} key-value heads do not fit {ranks} TP ranks"


def _is_put_off(model: Any, ranks: int) -> bool:
    """vLLM would refuse such a draft before there is a VllmConfig, which a proof may admit."""
    heads = model.model_arch_config.total_num_attention_heads or 0
    is_unknown_draft = model.runner_type == "draft" and not _known(model)
    return bool(is_unknown_draft and heads % ranks and fix_log.is_patched(PAD_HEADS))


def _admit(config: Any, models: list[Any]) -> None:
    """A model under construction makes VllmConfigs for its parts, which follow the whole."""
    target, ranks = models[0], config.parallel_config.tensor_parallel_size
    if ranks == 1 or all(map(_known, models)) or building.is_under_way():
        return
    misfits = any(_heads_misfit(model, ranks) for model in models)
    misfits |= bool(hidden_size_misfit(target.architecture, target.get_hidden_size(), ranks))
    was_padded = [model for model in models if padded_heads.plans_of(model) and not _known(model)]
    admission.admit_if_proved(config, models, misfits or bool(was_padded))
    if was_padded and not admission.admitted_by(target):
        raise fix_log.RefusedError(
            f"moepad: {PAD_HEADS}: this config of {was_padded[0].architecture} was saved by an "
            "engine that had padded its heads. Use the checkpoint's own config.json."
        )
    if admission.admitted_by(target) and config.lora_config:
        name = next(model.architecture for model in models if not _listed(model))
        reason = f"{name} is padded on the strength of a proof that loads no adapter"
        raise features.refusal(PAD_HEADS, reason, "--enable-lora")


def _require_draft_to_follow(config: Any, target: Any, draft: Any) -> None:
    """MTP's layers are built from the target's config or from the draft's, or from both. Gemma-4's
    also read the target's KV cache. So the two must hold the same heads in the same places."""
    own, theirs = padded_heads.plans_of(target), padded_heads.plans_of(draft)
    known = _known(draft)
    if not (plan := next(iter([*own, *theirs]), None)):
        ranks = config.speculative_config.draft_parallel_config.tensor_parallel_size
        if _is_put_off(draft, ranks):
            raise _unknown_draft(config, PAD_HEADS, _heads_misfit(draft, ranks))
        return
    if known is None:
        raise _unknown_draft(config, plan.mixer.fix_id, plan.reason)
    places = ([each._replace(reason="") for each in plans] for plans in (own, theirs))
    if draft.architecture in (known.mtp, known.dspark) and operator.ne(*places):
        feature = "an MTP draft whose heads or their format differ from the model's"
        raise features.refusal(plan.mixer.fix_id, plan.reason, feature)


def _pad_engine(config: Any) -> None:
    """vLLM builds a draft on the target's ranks, whatever its `draft_tensor_parallel_size`."""
    target, draft = config.model_config, features.draft_of(config)
    models = [target, draft] if draft else [target]
    _verifying.set(config)
    _admit(config, models)
    for model in models:
        _pad(model, config.parallel_config.tensor_parallel_size)
    plans = [plan for model in models for plan in padded_heads.plans_of(model)]
    for plan in plans:
        features.require_plain_server(plan.mixer.fix_id, plan.reason, config, plan.mixer.is_cached)
    if draft:
        _require_draft_to_follow(config, target, draft)
    if cached := [plan for plan in plans if plan.mixer.is_cached]:
        kv_transfer.require_handshake(config, cached[0])


def _wrap_update(original: Function) -> Function:
    def try_verify_and_update_config(config: Any, *args: Any, **kwargs: Any) -> Any:
        if config.model_config is not None:
            _pad_engine(config)
        return original(config, *args, **kwargs)

    return try_verify_and_update_config


def _refusal(config: Any, model: Any) -> fix_log.RefusedError | None:
    """The message for a model whose heads do not fit, and are not padded."""
    ranks = config.parallel_config.tensor_parallel_size
    if not (reason := _heads_misfit(model, ranks)):
        return None
    if model.runner_type == "draft":
        return _unknown_draft(config, PAD_HEADS, reason)
    heads = model.model_arch_config.total_num_attention_heads
    sizes = ", ".join(map(str, working_sizes(heads, model.get_total_num_kv_heads())))
    proof = "" if _known(model) else f" {admission.how_to_admit(config)}."
    return fix_log.RefusedError(
        f"moepad: {PAD_HEADS}: {reason}, and padded heads have not been shown to be right for "
        f"{model.architecture}.{proof} --tensor-parallel-size may be {sizes}. To use {ranks} GPUs, "
        f"try --data-parallel-size {ranks} or --pipeline-parallel-size {ranks} in its place."
    )


def _explain(error: Exception | None, config: Any, model: Any) -> None:
    """Only once vLLM has refused, so that a model that copes with its heads is left alone."""
    is_of_heads = isinstance(error, ValueError) and "heads" in str(error)
    if not (is_of_heads or isinstance(error, AssertionError)) or not fix_log.is_patched(PAD_HEADS):
        return
    if refusal := fix_log.decide(PAD_HEADS, _refusal, config, model):
        raise refusal from error


def _wrap_verify(original: Function) -> Function:
    def verify(model: Any, parallel_config: Any, *args: Any, **kwargs: Any) -> Any:
        # vLLM checks a draft before there is a VllmConfig, and again for each copy of that. It then
        # gives the draft's own TP size, which may not be the one that the draft is built at.
        if model.runner_type == "draft" and not padded_heads.plans_of(model):
            _pad(model, parallel_config.tensor_parallel_size)
        try:
            return original(model, parallel_config, *args, **kwargs)
        except Exception as error:
            if _is_put_off(model, parallel_config.tensor_parallel_size):
                return None
            if (config := _verifying.get()) and config.model_config is model:
                _explain(error, config, model)
            raise

    return verify


def _explain_build(build: ModelBuild) -> None:
    _explain(build.error, build.config, build.model_config)


PATCHES = (
    Patch(CONFIG, "VllmConfig.try_verify_and_update_config", _wrap_update, ("self",)),
    Patch(
        "vllm.config.model",
        "ModelConfig.verify_with_parallel_config",
        _wrap_verify,
        ("self", "parallel_config"),
    ),
)
EXPLAINING_STEP = Step(Stage.FAILED, _explain_build)
