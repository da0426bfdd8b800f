"""pad-vocab: pad the vocabulary to a size that TP divides.

vLLM already pads it, to 64 whatever the TP. Its loader zeroes those rows and its logits leave them
out, so only the multiple changes here.
"""

import inspect
from functools import partial
from typing import Any

from moepad.load_fix.reshard import (
    faults,
    features,
    hidden_size,
    saved_shards,
    through_transformers,
)
from moepad.shared import fix_log
from moepad.shared.fix import Fix, Function, Patch
from moepad.shared.layers import engine_setting
from moepad.shared.plan import PAD_VOCAB, vocab_multiple
from moepad.shared.signs import ModelPart, Sign
from moepad.shared.state import LayerState, remember


def _wrap_init(original: Function) -> Function:
    signature = inspect.signature(original)

    def init(layer: Any, *args: Any, **kwargs: Any) -> None:
        try:
            original(layer, *args, **kwargs)
            return
        except AssertionError:
            ranks, padded = (getattr(layer, n, 1) for n in ("tp_size", "org_vocab_size_padded"))
            if padded % ranks == 0 or not features.may_pad(engine_setting("model_config")):
                raise
        reason = f"vLLM pads the vocabulary to {padded}, which {ranks} TP ranks do not divide"
        features.require_plain_server(PAD_VOCAB, reason)
        fix_log.commit(PAD_VOCAB)
        call = signature.bind(layer, *args, **kwargs)
        call.arguments["padding_size"] = vocab_multiple(ranks, layer.padding_size)
        original(*call.args, **call.kwargs)
        remember(layer, LayerState(resharded_by=PAD_VOCAB))
        effect = f"{reason}, so it is padded to {layer.org_vocab_size_padded}"
        fix_log.took_effect(PAD_VOCAB, id(layer), effect)

    return init


FIX = Fix(
    id=PAD_VOCAB,
    symptom="TP does not divide the vocabulary: `... is not divisible by ...`",
    upstream="https://github.com/vllm-project/vllm/issues/31474",
    retirement="vLLM pads the vocabulary to a multiple of the TP size",
    signs=(
        Sign("is not divisible by", r"by \d", layer=ModelPart.VOCABULARY),
        Sign("RefusedError: moepad: pad-vocab: "),
    ),
    patches=(
        Patch(
            "vllm.model_executor.layers.vocab_parallel_embedding",
            "VocabParallelEmbedding.__init__",
            _wrap_init,
            ("self", "padding_size"),
        ),
        *through_transformers.PATCHES,
        *saved_shards.PATCHES,
    ),
    faults=partial(faults.of_changed_layers, PAD_VOCAB),
    steps=(hidden_size.STEP,),
)
