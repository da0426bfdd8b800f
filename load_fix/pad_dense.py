"""pad-dense: give a dense MLP or a shared expert zero columns, where TP cannot cut it."""

from collections.abc import Iterator

from moepad.load_fix.reshard import (
    adapters,
    dense,
    faults,
    hidden_size,
    saved_shards,
    through_transformers,
    whole_mlps,
)
from moepad.shared.fix import Fault, Fix, ModelBuild
from moepad.shared.plan import PAD_DENSE
from moepad.shared.signs import ModelPart, Sign, cut_in


def _faults(build: ModelBuild) -> Iterator[Fault]:
    yield from faults.of_changed_layers(PAD_DENSE, build)
    for part in (dense, through_transformers, whole_mlps):
        yield from part.unmended_faults(build)


FIX = Fix(
    id=PAD_DENSE,
    symptom="TP does not divide a dense MLP or a shared expert, or cuts its quantisation "
    "groups: `Failed to find a kernel that can implement the WNA16 linear layer`, `not divisible "
    "by`, or a crash in the first call; or either is cut under sequence parallelism, with no error",
    upstream="https://github.com/vllm-project/vllm/issues/12256",
    retirement="vLLM pads an MLP's linear layers to whole groups on every rank",
    signs=(
        *cut_in(ModelPart.DENSE),
        *cut_in(ModelPart.SHARED_EXPERT),
        Sign("RefusedError: moepad: pad-dense: "),
    ),
    patches=(
        *dense.PATCHES,
        *adapters.PATCHES,
        *through_transformers.PATCHES,
        *whole_mlps.PATCHES,
        *saved_shards.PATCHES,
    ),
    faults=_faults,
    steps=(dense.STEP, through_transformers.STEP, hidden_size.STEP),
)
