"""The one list of cases, for `moepad verify`, `moepad status` and pytest."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from moepad.harness.compat import A4W4_VARIABLE
from moepad.harness.spec import Case, Experts
from moepad.shared.errors import BadInputError
from moepad.shared.registry import FIX_IDS
from moepad.shared.settings import AITER_SCOPE

GPT_OSS = Experts("gpt-oss", 2880, 2880, full_size=(128, 4))
DEEPSEEK_V41 = Experts("mxfp4", 5120, 2304, full_size=(384, 6))
GEMMA_4 = Experts("nvfp4", 2816, 704, count=3, full_size=(128, 8))
SERVED = Experts("gpt-oss", 2880, 320, count=8, top_k=4, full_size=(32, 4))
# Padded in both dimensions on every backend, and quick.
SMALL = Experts("mxfp4", 448, 192, count=4, full_size=(32, 4))
SMALL_GPT_OSS = replace(SMALL, quant="gpt-oss")
# What AITER's own kernels are built for, with the intermediate size of 576 still unaligned.
MEDIUM = Experts("mxfp4", 1024, 576, count=4, full_size=(32, 4))

INT4 = Experts("gptq-int4", 1024, 1024, count=4, full_size=(32, 4))
CUT_INT4 = replace(INT4, quant="ct-int4", intermediate=384)

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRTLLM, CUTLASS = "flashinfer_trtllm", "flashinfer_cutlass"
UNEVEN = ((7, 2), (0, 3), (1, 1), (0, 0))
PREFILL_THEN_DECODE = ((96,), (1,), (7,), (64,))
# Where vLLM has NCCL write straight into the output, an assertion fails in place of the copy.
NCCL_WIDTH_ERROR = r"assert output\.shape == output_shape"
WIDTH_ERROR = rf"3072.*2880|2880.*3072|{NCCL_WIDTH_ERROR}"
A4W4 = {A4W4_VARIABLE: "1"}

finalize = partial(
    Case,
    fix="finalize-width",
    vendor="nvidia",
    backend=TRTLLM,
    faults=("error",),
    error=f"must match the size|output shape is expected to match|{NCCL_WIDTH_ERROR}",
)
finalize_control = partial(finalize, faults=(), control=True)
pad = partial(
    Case, fix="aiter-intermediate-pad", vendor="amd", backend="aiter", faults=("nan", "wrong")
)
pad_control = partial(pad, faults=(), control=True)
# gpt-oss runs CK-Tile, which writes every column: only a pad that covers live rows does harm.
hidden_rows = partial(pad, faults=("wrong",))
harmless_pad = partial(pad, faults=(), harmless_pad=True)
decode_nan = partial(pad, faults=("nan",), batches=PREFILL_THEN_DECODE, repeated=True)
reload = partial(Case, fix="reload-padding", faults=("nan", "wrong"), reload=True)
split = partial(
    Case, fix="split-quant-group", vendor="nvidia", backend=TRTLLM, faults=("wrong", "nan")
)
gate_up = partial(
    Case,
    fix="gate-up-padding",
    vendor="nvidia",
    backend=TRTLLM,
    faults=("wrong", "error"),
    error="AssertionError",
)
lora = partial(
    Case, fix="lora-slice", vendor="nvidia", backend="marlin", faults=("wrong",), lora=True
)
scales = partial(Case, fix="int4-w13-scales", vendor="nvidia", backend="marlin", faults=("wrong",))
align = partial(
    Case,
    fix="align-shards",
    vendor="nvidia",
    backend="marlin",
    faults=("refusal", "error", "wrong", "nan"),
    error="divisible|Marlin|MARLIN|thread config|tile|padding for w1|AssertionError|shape|size|"
    "device_gemm|multiple of|128-aligned",
)
at_tp3 = partial(
    Case,
    vendor="nvidia",
    backend="triton",
    experts=Experts("bf16", 256, 192),
    tp=3,
    faults=("refusal", "error"),
    error="divisible|tp_size|must divide",
)
# Eight experts are 3, 3 and 2 on three ranks. The models' own 32 or 128 do not divide either.
EIGHT = Experts("bf16", 512, 256, count=8, top_k=4, full_size=(32, 4))
EIGHT_GPT_OSS = replace(EIGHT, quant="gpt-oss", intermediate=768)
uneven = partial(
    Case,
    fix="pad-experts",
    vendor="nvidia",
    backend=TRTLLM,
    tp=3,
    ep=True,
    faults=("wrong", "error"),
    error="must match the size|shape",
)
uneven_control = partial(uneven, faults=(), control=True)
silently = partial(at_tp3, faults=("wrong",))
sequence_parallel = partial(silently, tp=2, dp=2, ep=True)
saved = partial(Case, fix="converted-shards", vendor="nvidia", faults=("wrong",), saved=True)
granite = partial(
    at_tp3,
    fix="pad-heads",
    experts=Experts("bf16", 1024, 512, count=32, top_k=8),
    server=True,
    trained=GRANITE,
)

# fmt: off
CASES = (
    finalize("gpt-oss-dp2-ep", experts=replace(GPT_OSS, count=4), dp=2, ep=True, batches=UNEVEN,
             error=WIDTH_ERROR),
    finalize("gpt-oss-dp2-ep-inductor", experts=GPT_OSS, dp=2, ep=True, compiled=True,
             batches=((7, 2), (3, 5)), error=WIDTH_ERROR),
    finalize("shared-experts-dp2", experts=replace(SMALL, hidden=1088, shared=True), dp=2,
             batches=UNEVEN),
    finalize("modular-without-dp", experts=replace(SMALL, renormalize=False), probe=True,
             batches=((5,), (1,), (0,), (3,))),
    finalize_control("control-mxfp8", experts=SMALL_GPT_OSS, mxfp8=True, dp=2, ep=True,
                     batches=((7, 2),)),
    finalize_control("control-monolithic", experts=SMALL_GPT_OSS),
    finalize_control("control-aligned-hidden", experts=replace(SMALL, hidden=512), dp=2, ep=True,
                     batches=((7, 2),)),

    decode_nan("v41-tp4-576-to-640", experts=DEEPSEEK_V41, tp=4),
    decode_nan("v41-tp8-288-to-384", experts=DEEPSEEK_V41, tp=8),
    hidden_rows("gpt-oss-aiter-tp1", experts=GPT_OSS),
    hidden_rows("gpt-oss-aiter-ep2", experts=GPT_OSS, tp=2, ep=True),
    harmless_pad("gpt-oss-aiter-tp8", experts=GPT_OSS, tp=8),
    hidden_rows("scope-bias-free", experts=replace(SMALL_GPT_OSS, intermediate=384),
                env={AITER_SCOPE: "bias-free"}),
    pad("w4a16", experts=MEDIUM, probe=True),
    hidden_rows("w4a16-bias", experts=SMALL_GPT_OSS, probe=True),
    pad("w4a4", experts=replace(MEDIUM, quant="quark-w4a4"), probe=True),
    pad("w4a4-clamped-swiglu", experts=replace(MEDIUM, quant="quark-w4a4", clamped=True),
        probe=True),
    pad("a4w4-dsv4-opt-in", experts=MEDIUM, env=A4W4, probe=True),
    pad_control("control-situ", experts=replace(MEDIUM, situ=True)),
    pad_control("control-aligned-aiter", experts=replace(MEDIUM, intermediate=512)),
    pad_control("control-fp8", experts=replace(MEDIUM, quant="fp8", intermediate=512)),

    reload("reload-trtllm", experts=SMALL_GPT_OSS, vendor="nvidia", backend=TRTLLM, probe=True),
    reload("reload-aiter", experts=replace(GPT_OSS, intermediate=768), vendor="amd",
           backend="aiter", tp=2),
    reload("reload-marlin", experts=SMALL_GPT_OSS, vendor="nvidia", backend="marlin", tp=2),

    split("split-2304-tp16", experts=replace(DEEPSEEK_V41, hidden=1024), tp=16),
    split("split-2304-tp16-marlin", experts=replace(DEEPSEEK_V41, hidden=1024), backend="marlin",
          tp=16),
    split("split-704-tp4-aiter", experts=replace(MEDIUM, intermediate=704), vendor="amd",
          backend="aiter", tp=4),
    split("split-352-tp2", experts=replace(SMALL, intermediate=352), tp=2, probe=True),
    split("split-352-tp2-situ", experts=replace(MEDIUM, intermediate=352, situ=True),
          vendor="amd", backend="aiter", tp=2),
    split("split-352-tp2-lora", experts=replace(SMALL, intermediate=352), backend="marlin",
          lora=True, tp=2),
    split("split-nvfp4-1856-tp8", experts=replace(GEMMA_4, hidden=512, intermediate=1856), tp=8,
          faults=("error", "wrong"), error="AssertionError", refused=True,
          without=("align-shards",)),
    split("control-whole-groups", experts=replace(SMALL, intermediate=320), tp=2, faults=(),
          control=True),

    gate_up("gemma-4-tp2-352-to-384", experts=GEMMA_4, tp=2),
    gate_up("gemma-4-tp4-176-to-192", experts=GEMMA_4, tp=4),
    gate_up("fp8-232-to-240", experts=replace(MEDIUM, quant="fp8", intermediate=232),
            backend=CUTLASS),
    gate_up("nvfp4-176-to-192", experts=replace(GEMMA_4, hidden=512, intermediate=176),
            probe=True),
    gate_up("control-aligned-nvfp4", experts=replace(GEMMA_4, hidden=512, intermediate=256),
            faults=(), control=True),

    lora("gpt-oss-lora-tp2", experts=replace(GPT_OSS, hidden=448), tp=2, probe=True),
    lora("gpt-oss-lora-tp4", experts=replace(GPT_OSS, hidden=448), tp=4, probe=True),
    lora("gpt-oss-lora-tp8", experts=replace(GPT_OSS, hidden=448), tp=8, faults=()),
    lora("fused-lora-tp1", experts=SMALL, fused_adapter=True, probe=True),
    lora("control-lora-unpadded", experts=replace(SMALL, intermediate=256), tp=2, faults=(),
         control=True),

    scales("gptq-int4-1024-tp8", experts=INT4, tp=8),
    scales("gptq-int8-256-tp2", experts=replace(INT4, quant="gptq-int8", intermediate=256), tp=2),
    scales("awq-int4-512-tp4", experts=replace(INT4, quant="awq-int4", intermediate=512), tp=4),
    scales("awq-int4-32-to-64", experts=replace(INT4, quant="awq-int4-g32", intermediate=32)),
    scales("ct-int4-128", experts=replace(INT4, quant="ct-int4", intermediate=128), probe=True),
    scales("ct-int4-asym-128", experts=replace(INT4, quant="ct-int4-asym", intermediate=128)),
    scales("ct-int8-128", experts=replace(INT4, quant="ct-int8", intermediate=128)),
    scales("control-two-groups", experts=replace(INT4, intermediate=512), tp=2, faults=(),
           control=True),
    scales("control-channel-scales", faults=(), control=True,
           experts=replace(INT4, quant="ct-int8-channel", intermediate=128)),

    align("align-gptq-640-tp8", experts=replace(INT4, intermediate=640), tp=8),
    align("align-gptq-704-tp1", experts=replace(INT4, intermediate=704), backend="auto"),
    align("align-awq-384-tp2", experts=replace(INT4, quant="awq-int4", intermediate=384), tp=2),
    align("align-ct-int4-384-tp2", experts=CUT_INT4, tp=2, probe=True),
    align("align-512-tp3", experts=replace(CUT_INT4, intermediate=512), tp=3),
    align("align-hidden-1088", experts=replace(INT4, quant="ct-int4-g32", hidden=1088,
          intermediate=256)),
    align("align-ct-mxfp4-704-tp2", experts=replace(INT4, quant="ct-mxfp4", intermediate=704),
          tp=2),
    align("align-reload", experts=CUT_INT4, tp=2, reload=True),
    align("align-lora", experts=CUT_INT4, tp=2, lora=True),
    align("align-fp8-block-640-tp8", experts=replace(INT4, quant="fp8-block", intermediate=640),
          backend="triton", tp=8, lora=True),
    align("align-mxfp4-96-tp4", experts=replace(SMALL, intermediate=96), backend=TRTLLM, tp=4),
    align("align-mxfp4-96-tp4-aiter", experts=replace(MEDIUM, intermediate=96), vendor="amd",
          backend="aiter", tp=4),
    align("align-nvfp4-1856-tp8", experts=replace(GEMMA_4, hidden=512, intermediate=1856),
          backend=TRTLLM, tp=8),
    align("align-nvfp4-cutlass", experts=replace(GEMMA_4, hidden=512), tp=2,
          backend=CUTLASS),
    align("align-bf16-trtllm", experts=replace(INT4, quant="bf16", intermediate=192),
          backend=TRTLLM),
    align("align-bf16-116-cutlass", experts=replace(INT4, quant="bf16", intermediate=232), tp=2,
          backend=CUTLASS),
    align("align-bf16-aiter", experts=replace(INT4, quant="bf16", intermediate=320), vendor="amd",
          backend="aiter"),
    align("align-fp8-192-aiter", experts=replace(MEDIUM, quant="fp8", intermediate=192),
          vendor="amd", backend="aiter"),
    align("control-aligned-marlin", experts=replace(INT4, quant="ct-int4-g32", intermediate=192),
          faults=(), control=True),

    at_tp3("dense-640-tp3", "pad-dense", part="dense MLP", probe=True),
    at_tp3("vocab-250-tp3", "pad-vocab", part="vocabulary", probe=True),
    at_tp3("heads-8-tp3", "pad-heads", part="attention", probe=True),
    at_tp3("mamba-8-tp3", "pad-mamba-heads", part="Mamba", probe=True),
    at_tp3("vision-4-tp3", "replicate-vision", part="vision tower", probe=True),
    at_tp3("control-whole-heads", "pad-heads", part="attention", tp=2, faults=(), control=True),

    uneven("ep3-mxfp4-monolithic", experts=replace(EIGHT, quant="mxfp4"), reload=True),
    uneven("ep3-mxfp4-dp3", experts=replace(EIGHT, quant="mxfp4"), tp=1, dp=3,
           batches=((7, 2, 1), (0, 3, 0))),
    uneven("ep3-gpt-oss", experts=EIGHT_GPT_OSS),
    uneven("ep3-gpt-oss-dp3", experts=replace(EIGHT_GPT_OSS, hidden=448), tp=1, dp=3,
           batches=((7, 2, 1),)),
    uneven("ep3-gpt-oss-aiter", experts=EIGHT_GPT_OSS, vendor="amd",
           backend="aiter"),
    uneven("ep3-bf16-trtllm", experts=EIGHT),
    uneven("ep3-nvfp4-cutlass", experts=replace(EIGHT, quant="nvfp4"), backend=CUTLASS),
    uneven("ep3-bf16-cutlass", experts=EIGHT, backend=CUTLASS, probe=True),
    uneven("ep7-fp8-cutlass", experts=replace(EIGHT, quant="fp8"), backend=CUTLASS, tp=7),
    uneven("ep6-fp8-block-cutlass", experts=replace(EIGHT, quant="fp8-block"), backend=CUTLASS,
           tp=6),
    uneven_control("control-ep2-cutlass", experts=EIGHT, backend=CUTLASS, tp=2),
    uneven_control("control-ep3-marlin", experts=replace(EIGHT, quant="ct-int4"), backend="marlin"),
    uneven_control("control-ep3-aiter", experts=replace(EIGHT, quant="mxfp4"), vendor="amd",
                   backend="aiter"),

    sequence_parallel("shared-expert-tp2-dp2-ep", "pad-dense", part="shared expert"),
    sequence_parallel("one-token-tp2-dp2-ep", "sequence-parallel-row", part="one token",
                      probe=True),
    silently("one-matrix-lora-tp2", "lora-slice", part="adapted projection", tp=2, lora=True,
             probe=True),
    silently("latent-moe-tp3", "latent-moe-tail", part="latent MoE", probe=True),
    silently("latent-moe-tp2-dp2", "latent-moe-tail", part="latent MoE", tp=2, dp=2),
    at_tp3("control-latent-moe-tp2", "latent-moe-tail", part="latent MoE", tp=2, faults=(),
           control=True),
    at_tp3("all-reduce-tp3", "aiter-all-reduce", vendor="amd", part="all-reduce", probe=True,
           error="no attribute 'world_size'"),
    silently("gpt-oss-bf16-reload", "gpt-oss-reload", part="gpt-oss in BF16", tp=1, reload=True,
             probe=True),
    silently("gpt-oss-sinks-reload", "gpt-oss-reload", part="gpt-oss's sinks", tp=1, reload=True,
             probe=True),
    at_tp3("lora-experts-reload", "lora-reload", part="adapted experts", tp=1, lora=True,
           reload=True, faults=("wrong", "error"), error="KeyError", probe=True),
    silently("stages-tp2-pp2", "pipeline-partial-sums", part="pipeline stages", tp=2, pp=2,
             probe=True),
    at_tp3("control-stages-pp2", "pipeline-partial-sums", part="pipeline stages", tp=1, pp=2,
           faults=(), control=True),

    saved("saved-bf16-cutlass", experts=EIGHT, backend=CUTLASS, probe=True),
    saved("saved-fp8-block-cutlass", experts=replace(EIGHT, quant="fp8-block"), backend=CUTLASS),
    saved("saved-bf16-aiter", experts=EIGHT, vendor="amd", backend="aiter"),
    saved("control-saved-triton", experts=EIGHT, backend="triton", faults=(), control=True),

    finalize("serve-gpt-oss-dp2-ep", experts=SERVED, dp=2, ep=True, error=WIDTH_ERROR, server=True),
    harmless_pad("serve-gpt-oss-aiter-tp2", experts=SERVED, tp=2, server=True),
    hidden_rows("serve-gpt-oss-aiter-tp1", experts=replace(SERVED, hidden=448), server=True),
    scales("serve-int4-one-group", experts=replace(INT4, quant="ct-int4", intermediate=128, top_k=4,
           full_size=None), server=True),
    align("serve-ct-mxfp4-352", experts=replace(INT4, quant="ct-mxfp4", intermediate=352, top_k=4,
          full_size=None), server=True),
    align("serve-int4-384-tp2", experts=replace(CUT_INT4, top_k=4, full_size=None), tp=2,
          server=True),
    align("serve-granite-dp3", experts=Experts("bf16", 1024, 512, count=32, top_k=8), dp=3,
          backend="triton", server=True, trained=GRANITE),
    granite("serve-granite-tp3"),
    granite("serve-granite-tp6", tp=6),
    granite("serve-granite-tp3-ep", fix="pad-experts", ep=True, backend=CUTLASS),
    at_tp3("serve-smollm2-tp2", "pad-heads", tp=2, server=True, trained=SMOLLM2),
    at_tp3("serve-smollm2-tp4", "pad-heads", tp=4, server=True, trained=SMOLLM2),
)
# fmt: on
BY_ID = {case.id: case for case in CASES}


def select(names: Sequence[str] = (), servers: bool = False) -> list[Case]:
    """The cases with these ids, or of these fixes. No name selects them all.

    A server case is left out unless it is named, or `servers` is set. One that downloads runs only
    by name, as do a retired fix's, which show whether a vLLM still needs it.
    """
    known = {name: None for case in CASES for name in (case.fix, case.id)}
    for name in names:
        if name not in known:
            raise BadInputError(f"there is no case or fix {name!r}; valid: {', '.join(known)}")
    fixes = names or FIX_IDS
    return [
        case
        for case in CASES
        if case.id in names
        or (case.fix in fixes and (servers or not case.server) and not case.trained)
    ]
