"""Whole engines of the small MiniMax-M3 on what only it needs: a long text, and its own images."""

import shutil

import numpy
import rank_engine
import small_minimax_m3

_LONG = [(7 * i * i + 13 * i) % 900 + 3 for i in range(330)]
_ROOM = {"max_model_len": 512, "max_num_batched_tokens": 200}
_SIDE = 112


def serve(rank, scratch, folder, ranks, port, settings, then):
    import cpu_minimax_m3
    import torch

    if "MXFP8" in (folder / "config.json").read_text() and not torch.cuda.is_available():
        cpu_minimax_m3.emulate_mxfp8()
    rank_engine.PROMPTS[0] = _LONG
    return rank_engine.serve(rank, scratch, folder, ranks, port, _ROOM | settings, then)


def exchange_index_heads(rank, scratch, source, target):
    """The same checkpoint, except that the last two KV heads have each other's index head."""
    from safetensors.torch import load_file, save_file

    shutil.copytree(source, target)
    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if "index_q_proj" in name]:
        tensors[name] = tensors[name].unflatten(0, (4, -1))[[0, 1, 3, 2]].flatten(0, 1)
    save_file(tensors, target / "model.safetensors", metadata={"format": "pt"})


def add_processor(rank, scratch, source, target):
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers
    from vllm.transformers_utils.processors import minimax_m3

    shutil.copytree(source, target)
    marks = {n: f"]<]{name}[>[" for name, n in small_minimax_m3.MARKS.items()}
    words = {marks.get(n, f"w{n}"): n for n in range(small_minimax_m3.VOCAB)}
    tokenizer = Tokenizer(models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(marks.values()))
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="w2")
    images = minimax_m3.MiniMaxM3VLImageProcessor(max_pixels=_SIDE**2)
    for part in (fast, images, minimax_m3.MiniMaxM3VLVideoProcessor()):
        part.save_pretrained(target)


def see(rank, scratch, folder, ranks, port):
    """The logprobs of a text after each of two images, and the fixes that acted."""
    from PIL import Image
    from vllm import SamplingParams

    from moepad.shared import fix_log

    settings = {"language_model_only": False, "skip_tokenizer_init": False}
    settings |= {"limit_mm_per_prompt": {"image": 1, "video": 0}, "max_num_batched_tokens": 128}
    llm = rank_engine.start(rank, folder, ranks, port, settings)
    pixels = numpy.random.default_rng(0).integers(0, 256, (2, _SIDE, _SIDE, 3), numpy.uint8)
    text = "w5 ]<]image[>[ w7 w300 w41 w9"
    prompts = [{"prompt": text, "multi_modal_data": {"image": Image.fromarray(p)}} for p in pixels]
    asked = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0)
    results = llm.generate(prompts, asked, use_tqdm=False)
    last = [zip(r.prompt_token_ids[-4:], r.prompt_logprobs[-4:], strict=True) for r in results]
    logprobs = numpy.array([[scores[token].logprob for token, scores in row] for row in last])
    return logprobs, {name for name, entry in fix_log.engine.fixes.items() if entry.layers}
