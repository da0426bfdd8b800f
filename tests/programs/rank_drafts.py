"""A whole engine with a draft, one process for each rank."""

import rank_engine

_NEW_TOKENS = 7


def classes(rank, scratch):
    """By the name of a draft's architecture, the class that vLLM builds."""
    from vllm.model_executor.models.registry import _SPECULATIVE_DECODING_MODELS

    return _SPECULATIVE_DECODING_MODELS


def _draft_of(worker):
    runner = worker.model_runner
    return (getattr(runner, "speculator", None) or runner.drafter).model


def _reload(worker):
    """As a weight transfer to the draft does. Its own weights are scrambled first."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model_loader, reload

    draft, config = _draft_of(worker), worker.vllm_config
    own = config.speculative_config.draft_model_config
    for parameter in set(draft.parameters()) - set(worker.get_model().parameters()):
        parameter.data.fill_(3)
    with set_current_vllm_config(config):
        reload.initialize_layerwise_reload(draft)
        draft.load_weights(get_model_loader(config.load_config).get_all_weights(own, draft))
        reload.finalize_layerwise_reload(draft, own)


def _watch(worker, seen):
    """Keeps the logprobs of every step of the draft, except of those in a CUDA graph."""
    draft = _draft_of(worker)
    compute = draft.compute_logits

    def compute_logits(*args, **kwargs):
        logits = compute(*args, **kwargs)
        seen.append(logits.float().log_softmax(-1).nan_to_num(neginf=0).cpu())
        return logits

    draft.compute_logits = compute_logits


def draft(rank, scratch, folder, ranks, port, settings, reload):
    """The tokens, the draft's logprobs, the share of its tokens that were accepted, and the fixes
    that acted."""
    from vllm import SamplingParams

    from moepad.shared import fix_log

    if "kv_lora_rank" in (folder / "config.json").read_text():
        settings["max_num_batched_tokens"] = 256  # on the CPU, MLA takes a prompt only whole
    llm, seen = rank_engine.start(rank, folder, ranks, port, settings), []
    if reload:
        llm.collective_rpc(_reload)
    llm.collective_rpc(_watch, args=(seen,))
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    counts, count = [], scheduler.make_spec_decoding_stats

    def counting(stats, num_draft_tokens, num_accepted_tokens, **more):
        counts.append((num_draft_tokens, num_accepted_tokens))
        return count(stats, num_draft_tokens, num_accepted_tokens, **more)

    scheduler.make_spec_decoding_stats = counting
    asked = SamplingParams(temperature=0, max_tokens=_NEW_TOKENS, ignore_eos=True)
    prompts = [{"prompt_token_ids": each} for each in rank_engine.PROMPTS[::2]]
    results = llm.generate(prompts, asked, use_tqdm=False)
    drafted, accepted = map(sum, zip(*counts, strict=True))
    acted = {name for name, entry in fix_log.engine.fixes.items() if entry.layers}
    tokens = [list(each.outputs[0].token_ids) for each in results]
    return tokens, [each.numpy() for each in seen], accepted / drafted, acted
