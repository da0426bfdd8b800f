"""A whole engine on a small checkpoint, one process for each rank, and Transformers beside it."""

import runpy
from contextlib import suppress
from functools import partial
from importlib import import_module
from unittest.mock import patch

import small_deepseek_v4
import small_models
import small_sparse_mla

from moepad.harness import engine

CHUNK, NEW_TOKENS = 32, 6
# The first is past the sliding window and past two prefill chunks. The last id is the highest.
PROMPTS = [
    [(7 * i * i + 13 * n) % 900 + 3 for i in range(n - 1)] + [small_models.VOCAB - 1]
    for n in (75, 5, 37)
]
_FOR_ALL = (
    "moepad.matrix.serving.small_model",
    "transformers.models.mixtral.modeling_mixtral",
    "transformers.models.auto.modeling_auto",
    "vllm.model_executor.models.deepseek_v2",
)


def preload_cpu():
    import wrapt

    def choose(platforms):
        from moepad.matrix.standins.cpu_platform import ServerPlatform

        ServerPlatform.register_triton_kernel_overrides = lambda _: None  # none is run
        platforms._current_platform = ServerPlatform()

    wrapt.register_post_import_hook(choose, "vllm.platforms")
    for name in ("vllm.entrypoints.llm", "cpu_kernels", *_FOR_ALL):
        import_module(name)
    from moepad.matrix.standins import install

    install._import_moe_code()
    in_some_releases = ("vllm.model_executor.models.qwen3_5", "vllm.v1.worker.cpu_model_runner")
    for name in (*install._SLOW_IMPORTS, *in_some_releases):
        with suppress(ImportError):
            import_module(name)


def preload_interpreted():
    """vLLM's CPU convolution for Mamba cannot take back a draft. Its Triton one can."""
    preload_cpu()
    from vllm.model_executor.layers.mamba import mamba_mixer2
    from vllm.platforms import current_platform

    with patch.object(type(current_platform), "is_cpu", lambda _: False):
        on_a_gpu = runpy.run_module("vllm.model_executor.layers.mamba.ops.causal_conv1d")
    mamba_mixer2.causal_conv1d_update = on_a_gpu["causal_conv1d_update"]
    with suppress(ImportError, AttributeError):  # some releases lack these models
        import_module("cpu_deepseek_v4").before_an_engine()


def write(rank, scratch, name, folder, quant, changes):
    small_models.write(name, folder, quant, **changes)


def reference(rank, scratch, folder, texts):
    from moepad.matrix.serving.small_model import logprobs_of

    return logprobs_of(small_models.reference(folder), texts)


def _on_the_cpu():
    return {
        "dtype": "float32",
        "worker_cls": "cpu_kernels.Worker",
        "enforce_eager": True,
        "compilation_config": {"custom_ops": ["none"]},
        "moe_backend": "triton",
    }


def _on_a_gpu(mla):
    if mla:  # vLLM's own plain-torch prefill, since FlashAttention may not be installed
        from vllm.platforms import current_platform
        from vllm.v1.attention.backends.mla.prefill.cpu_sdpa import CPUSDPAMLAPrefillBackend

        current_platform.get_mla_prefill_backend_cls = lambda _: CPUSDPAMLAPrefillBackend
    return {
        "dtype": "bfloat16",
        "attention_backend": "TRITON_MLA" if mla else "TRITON_ATTN",
        "gdn_prefill_backend": "triton",
        "gpu_memory_utilization": 0.01,
        "compilation_config": {
            "mode": 0,
            "cudagraph_mode": "FULL_DECODE_ONLY",
            "cudagraph_capture_sizes": [1, 2, 4],
        },
    }


def _answers(llm, adapter=None):
    """Each text's tokens, and the logprobs of the last of them: as a rule, of all but the first."""
    from vllm import SamplingParams

    config = llm.llm_engine.vllm_config
    first = config.parallel_config.data_parallel_rank % len(PROMPTS)
    prompts = PROMPTS[first:] + PROMPTS[:first]  # so that DP ranks have different batches
    # With these vLLM cannot score a prompt, or not on the first rank.
    stages = config.parallel_config.pipeline_parallel_size
    of_prompts = None if config.lora_config or stages > 1 else 0
    asked = SamplingParams(
        temperature=0,
        max_tokens=NEW_TOKENS,
        ignore_eos=True,
        logprobs=0,
        prompt_logprobs=of_prompts,
    )
    found, results = [], []
    for batch in (prompts, PROMPTS[1:2]):  # the second has steps of one token
        batch = [{"prompt_token_ids": prompt} for prompt in batch]
        results += llm.generate(batch, asked, use_tqdm=False, lora_request=adapter)
    for result in results:
        tokens = [*result.prompt_token_ids, *result.outputs[0].token_ids]
        scores = [*(result.prompt_logprobs or [])[1:], *result.outputs[0].logprobs]
        scored = zip(tokens[-len(scores) :], scores, strict=True)
        found.append((tokens, [score[token].logprob for token, score in scored]))
    return found


def _scramble(model):
    for each in model.parameters():
        each.data.fill_(3)


def _sleep_and_wake(llm):
    """Level 1 keeps the weights on the host. Level 2 drops them, and their padding too."""
    llm.sleep(level=1)
    llm.wake_up()
    llm.sleep(level=2)
    llm.wake_up(tags=["weights"])
    llm.apply_model(_scramble)
    llm.collective_rpc("reload_weights")
    llm.wake_up(tags=["kv_cache"])


def _patch_sparsely(folder, model):
    """Every weight of the checkpoint in `folder`, as two updates of every second entry."""
    import torch
    from safetensors.torch import load_file
    from vllm.model_executor.model_loader import checkpoint_weight_patch as sparse

    for first in (0, 1):
        patches = [
            sparse.CheckpointWeightPatch(
                name, t.shape, t.dtype, t.flatten()[first::2], torch.arange(first, t.numel(), 2)
            )
            for name, t in load_file(folder / "model.safetensors").items()
        ]
        sparse.load_checkpoint_weight_patches(model, patches)


def start(rank, folder, ranks, port, settings):
    import torch

    config = (folder / "config.json").read_text()
    gpu = torch.cuda.is_available()
    given = _on_a_gpu("kv_lora_rank" in config) if gpu else _on_the_cpu()
    given |= small_sparse_mla.on_a_gpu(config) | small_deepseek_v4.on_a_gpu(config) if gpu else {}
    if "ConditionalGeneration" in config or "vision_config" in config:
        given["language_model_only"] = True
    if "minimax_m3" in config:  # its sparse attention takes no other size
        given["block_size"] = 128
        if gpu:
            import_module("cpu_minimax_m3").install_on_a_gpu()
    if "engram" in config:  # whose tables only a GPU can read from the host
        given["engram_config"] = {"cpu_offload": False}
    if "qwen4_exp" in config and gpu:
        import_module("cpu_qwen4").do_without_other_libraries()
        given |= {"attention_backend": None, "kernel_config": {"enable_jit_warmup": False}}
    if "MiMoV2" in config and gpu:  # its values are narrower than its keys
        given["attention_backend"] = "TRITON_ATTN_DIFFKV"
    elif "MiMoV2" in config:
        import_module("cpu_mimo").allow_float32()
    given["skip_tokenizer_init"], given["trust_remote_code"] = True, "auto_map" in config
    tp = ranks // settings.get("data_parallel_size", 1) // settings.get("pipeline_parallel_size", 1)
    given |= {"tensor_parallel_size": tp, "max_num_batched_tokens": CHUNK}
    given |= {"max_model_len": 128, "enable_prefix_caching": False}
    given |= {"max_num_seqs": 4, "kv_cache_memory_bytes": 2**26}
    return engine.start(rank, folder, ranks, port, given | settings)


def _reload_as_a_trainer(folder, worker):
    """One that holds a PEFT model, in which the wrapped layers' names have `base_layer`."""
    from safetensors.torch import load_file

    weights = load_file(folder / "model.safetensors").items()
    named = ((name.replace("_proj.", "_proj.base_layer."), each) for name, each in weights)
    worker.reload_weights(weights_iterator=named)


def serve(rank, scratch, folder, ranks, port, settings, then):
    """`then` is a step, or a tuple of them: `reload`, `trainer's reload`, `sleep`, an adapter to
    load while serving, a checkpoint to update to, or an empty folder to save the shards in."""
    from vllm.lora.request import LoRARequest

    from moepad.shared import fix_log

    llm, adapter = start(rank, folder, ranks, port, settings), None
    for step in then if isinstance(then, tuple) else filter(None, [then]):
        if step == "reload":
            llm.apply_model(_scramble)
            llm.collective_rpc("reload_weights")
        elif step == "trainer's reload":
            llm.apply_model(_scramble)
            llm.collective_rpc(partial(_reload_as_a_trainer, folder))
        elif step == "sleep":
            _sleep_and_wake(llm)
        elif (step / "adapter_config.json").exists():
            _answers(llm)
            adapter = LoRARequest("adapter", 1, str(step))
        elif (step / "model.safetensors").exists():
            llm.apply_model(partial(_patch_sparsely, step))
        else:
            llm.collective_rpc("save_sharded_state", args=(str(step),))
    acted = {name: entry.effects for name, entry in fix_log.engine.fixes.items() if entry.layers}
    return _answers(llm, adapter), acted, fix_log.engine.snapshot()["guard"]
