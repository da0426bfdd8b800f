"""A whole engine of the small Qwen3.5, Gemma-3 or GLM-5.3, whose vision tower sees two images."""

import json
import shutil

import numpy
import rank_engine
import small_models

QWEN_MARKS = {"vision_start": 990, "vision_end": 991, "image_pad": 992, "video_pad": 993}
GEMMA_MARKS = {"boi": 995, "eoi": 996, "image": 997}
GLM_MARKS = {"begin_of_image": 990, "end_of_image": 991, "image": 992, "video": 993}
GLM_MARKS |= {"begin_of_video": 994, "end_of_video": 995}
SIDE = 64


def _is_gemma(folder):
    return "gemma3" in (folder / "config.json").read_text()


def _tokenizer(marks, **more):
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    marks = {n: f"<|{name}|>" for name, n in marks.items()}
    marks |= {980 + n: "\n" * n for n in range(1, 5)}  # which Gemma puts around an image
    words = {marks.get(n, f"w{n}"): n for n in range(small_models.VOCAB)}
    tokenizer = Tokenizer(models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(marks.values()))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="w2", **more)


def _gemmas_processor():
    import transformers

    named = {f"{name}_token": f"<|{name}|>" for name in GEMMA_MARKS}
    tokenizer = _tokenizer(GEMMA_MARKS, extra_special_tokens=named)
    images = transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    return transformers.Gemma3Processor(images, tokenizer, image_seq_length=4)


def _add_glms_processor(config, target):
    import transformers

    keys = ("image_start", "image_end", "image", "video", "video_start", "video_end")
    config |= {f"{key}_token_id": n for key, n in zip(keys, GLM_MARKS.values(), strict=True)}
    (target / "config.json").write_text(json.dumps(config))
    sizes = {"min_image_tokens": 4, "max_image_tokens": 16}
    transformers.Glm5NextProcessor(
        transformers.Glm5NextImageProcessor(**sizes),
        _tokenizer(GLM_MARKS),
        transformers.Glm5NextVideoProcessor(**sizes),
    ).save_pretrained(target)


def add_processor(rank, scratch, source, target):
    import transformers

    shutil.copytree(source, target, dirs_exist_ok=True)
    if _is_gemma(source):
        _gemmas_processor().save_pretrained(target)
        return
    config = json.loads((target / "config.json").read_text())
    if config["model_type"] == "glm5_next":
        _add_glms_processor(config, target)
        return
    config |= {f"{name.removesuffix('_pad')}_token_id": n for name, n in QWEN_MARKS.items()}
    (target / "config.json").write_text(json.dumps(config))
    sizes = {"patch_size": 16, "size": {"shortest_edge": SIDE**2, "longest_edge": SIDE**2}}
    transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(**sizes),
        _tokenizer(QWEN_MARKS),
        transformers.Qwen3VLVideoProcessor(**sizes),
    ).save_pretrained(target)


def see(rank, scratch, folder, ranks, port):
    from PIL import Image
    from vllm import SamplingParams

    from moepad.shared import fix_log

    settings = {"language_model_only": False, "skip_tokenizer_init": False}
    settings["limit_mm_per_prompt"] = {"image": 1, "video": 0}
    if is_glm := "glm5_next" in (folder / "config.json").read_text():
        settings["max_num_batched_tokens"] = 128  # on the CPU, MLA takes a prompt only whole
    llm = rank_engine.start(rank, folder, ranks, port, settings)
    image = "<|boi|>" if _is_gemma(folder) else "<|vision_start|><|image_pad|><|vision_end|>"
    if is_glm:
        image = "<|begin_of_image|><|image|><|end_of_image|>"
    text = f"w5 {image} w7 w300 w41 w9"
    pixels = numpy.random.default_rng(0).integers(0, 256, (2, SIDE, SIDE, 3), numpy.uint8)
    prompts = [{"prompt": text, "multi_modal_data": {"image": Image.fromarray(p)}} for p in pixels]
    asked = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0)
    results = llm.generate(prompts, asked, use_tqdm=False)
    last = [zip(r.prompt_token_ids[-4:], r.prompt_logprobs[-4:], strict=True) for r in results]
    logprobs = numpy.array([[scores[token].logprob for token, scores in row] for row in last])
    return logprobs, [name for name, entry in fix_log.engine.fixes.items() if entry.layers]
