"""pad-dense: give a dense MLP or a shared expert zero columns, where TP cannot cut it."""

from moepad.load_fix.reshard import (
    dense,
    hidden_size,
    saved_shards,
    through_transformers,
    whole_mlps,
)
from moepad.shared.fix import Fix
from moepad.shared.plan import PAD_DENSE
from moepad.shared.signs import Layer, Sign, cut_in

FIX = Fix(
    id=PAD_DENSE,
    symptom="TP does not divide a MoE model's dense MLP or shared expert, or cuts its quantisation "
    "groups: `Failed to find a kernel that can implement the WNA16 linear layer`, `not divisible "
    "by`, or a crash in the first call; or either is cut under sequence parallelism, with no error",
    upstream="https://github.com/vllm-project/vllm/issues/12256",
    retirement="vLLM pads an MLP's linear layers to whole groups on every rank",
    signs=(
        *cut_in(Layer.DENSE),
        *cut_in(Layer.SHARED_EXPERT),
        Sign("RefusedError: moepad: pad-dense: "),
    ),
    patches=(
        *dense.PATCHES,
        *through_transformers.PATCHES,
        *through_transformers.CHECKING,
        *whole_mlps.PATCHES,
        *hidden_size.PATCHES,
        *saved_shards.PATCHES,
    ),
)
