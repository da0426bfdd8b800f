"""Run inside ranks by test_features.py."""

import shutil

import rank_engine
import small_models

LONG_PROMPT = [(7 * i * i) % 900 + 3 for i in range(1300)]
"""Longer than a block of a hybrid model, which is as large as a Mamba state."""
_TOKENS = [chr(0x4E00 + n) for n in range(small_models.VOCAB)]
_LONG = {"max_model_len": 1400, "max_num_batched_tokens": 1400, "enable_prefix_caching": True}


def _ask(llm):
    """How many of the prompt's tokens were cached, and the logprobs of what follows it."""
    from vllm import SamplingParams

    asked = SamplingParams(temperature=0, max_tokens=1, logprobs=-1, detokenize=False)
    [result] = llm.generate({"prompt_token_ids": LONG_PROMPT}, asked, use_tqdm=False)
    scores = result.outputs[0].logprobs[0]
    return result.num_cached_tokens, [scores[token].logprob for token in range(small_models.VOCAB)]


def twice(rank, scratch, folder, ranks, port, settings):
    """With offloading, the GPU's own cache is emptied between the two."""
    llm = rank_engine.start(rank, folder, ranks, port, _LONG | {"max_logprobs": -1} | settings)
    first = _ask(llm)
    if "kv_offloading_size" in settings:
        llm.generate({"prompt_token_ids": [5]}, use_tqdm=False)  # in which the stores finish
        assert llm.reset_prefix_cache()
    return first, _ask(llm)


def add_tokenizer(rank, scratch, source, target):
    """Each token is one character."""
    import transformers
    from tokenizers import Tokenizer, models

    shutil.copytree(source, target, dirs_exist_ok=True)
    tokenizer = Tokenizer(models.WordLevel({c: n for n, c in enumerate(_TOKENS)}, _TOKENS[0]))
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_TOKENS[2])
    fast.save_pretrained(target)


def choose(rank, scratch, folder, ranks, port, settings):
    """The tokens that it chooses, of the few at the vocabulary's end that a grammar allows."""
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    llm = rank_engine.start(rank, folder, ranks, port, {"skip_tokenizer_init": False} | settings)
    grammar = StructuredOutputsParams(regex=f"({'|'.join(_TOKENS[-6:])}){{3}}")
    asked = SamplingParams(temperature=0, max_tokens=8, structured_outputs=grammar)
    [result] = llm.generate({"prompt_token_ids": rank_engine.PROMPTS[1]}, asked, use_tqdm=False)
    return list(result.outputs[0].token_ids)


def nixl_hashes(rank, scratch, folder, sizes):
    """For each TP size: the KV heads that vLLM is told of, and what its NIXL worker compares."""
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl import base_worker
    from vllm.plugins import load_general_plugins

    from moepad.harness import configure

    load_general_plugins()
    found = []
    for ranks in sizes:
        model, parallel = configure.model_config(folder), configure.parallel_config(ranks, 1, False)
        config = configure.vllm_config(model, parallel, "triton", 0)
        compared = base_worker.compute_nixl_compatibility_hash(config, "FLASH_ATTN")
        found.append((model.get_total_num_kv_heads(), compared))
    return found
